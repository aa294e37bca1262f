# A vLLM server on Kubernetes. For specplan's sake its model is a config: yours would be a hub id or a folder.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 4
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H200
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args:
            - qwen3-32b.json
            - --max-model-len=32768 # the product's limit
            - --max-num-seqs=128
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
          resources:
            limits:
              nvidia.com/gpu: 1
