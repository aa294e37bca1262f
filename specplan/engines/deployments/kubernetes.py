"""Kubernetes workloads, KServe's services, and the values of vLLM's two Helm charts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from specplan.core.deployment import Stated, Unsettled
from specplan.core.errors import SpecplanError
from specplan.core.names import EngineName
from specplan.engines.deployments.nodes import Node
from specplan.engines.deployments.options import Option
from specplan.engines.deployments.scripts import found_at, in_container
from specplan.engines.deployments.shell import split
from specplan.engines.deployments.sites import Files, Found, Site
from specplan.engines.deployments.text import Edit, Text, Word, words_of
from specplan.hardware.node_labels import gpu_of_label, is_gpu_label

_OTHER_DEVICES = (
    r"google\.com/tpu|aws\.amazon\.com/neuron|habana\.ai/|gpu\.intel\.com/|nvidia\.com/mig|huawei\.com/"
    r"|amd\.com/gpu"
)
_CHART_KEYS = (
    "maxModelLen",
    "dtype",
    "tensorParallelSize",
    "maxNumSeqs",
    "gpuMemoryUtilization",
    "enablePrefixCaching",
    "runner",
)


def in_cluster(roots: Sequence[Node], files: Files) -> Iterator[Found]:
    objects = [one for root in roots for one in root["items"].items or [root]]
    maps = {one["metadata", "name"].value: one["data"] for one in objects if one["kind"].value == "ConfigMap"}
    runtimes = {
        one["metadata", "name"].value: one for one in objects if one["kind"].value.endswith("ServingRuntime")
    }
    has_service = any(one["kind"].value == "InferenceService" for one in objects)
    for one in objects:
        kind, site = one["kind"].value, Site(files=files, name=one["metadata", "name"].value)
        if kind == "InferenceService" and one["spec", "predictor", "model"]:
            yield from _predictor(one["spec", "predictor"], runtimes, maps, site)
        elif kind == "LLMInferenceService":
            yield from _llm_service(one["spec"], maps, site)
        elif one["servingEngineSpec"]:
            for model in one["servingEngineSpec", "modelSpec"].items:
                yield _production_stack(model, replace(site, name=model["name"].value))
        elif not kind and one["image", "command"]:
            yield from _vllm_chart(one, site)
        elif kind and kind != "ConfigMap" and not (has_service and kind.endswith("ServingRuntime")):
            for pod in (node for node in one.walk() if node["containers"].items):
                for container in pod["containers"].items:
                    here = _site(pod, container, maps, site)
                    yield from in_container(
                        _words(container["command"], here), _words(container["args"], here), here
                    )


def _site(pod: Node, container: Node, maps: dict[str, Node], site: Site) -> Site:
    environment: dict[str, Word] = {}
    for source in container["envFrom"].items:
        name = source["configMapRef", "name"].value
        if name in maps:
            environment |= {
                source["prefix"].value + key: Word(one.text, one) for key, one in maps[name].entries.items()
            }
        elif name:
            site = replace(site, unread_variables=f"the ConfigMap {name}")
    for entry in container["env"].items:
        name, reference = entry["name"].value, entry["valueFrom", "configMapKeyRef"]
        value = (
            maps[reference["name"].value][reference["key"].value]
            if reference["name"].value in maps
            else entry["value"]
        )
        is_known = value or not entry["valueFrom"]
        environment[name] = Word(
            _expanded(value.text, environment, site)
            if is_known
            else _unknown(entry["name"].text, name, site),
            entry,
        )
    resources = container["resources", "requests"].entries | container["resources", "limits"].entries
    site = replace(
        site,
        environment=environment,
        image=container["image"].text,
        gpus=next(
            (one.text for key, one in resources.items() if key.endswith("/gpu") and one.value.isdigit()), None
        ),
        inline=dict(_mounted(pod, container, maps)),
        working_folder=container["workingDir"].value,
        add_arguments=partial(_add_list, container, "args"),
        add_variable=partial(_add_variable, container),
    )
    site = _with_gpu(
        site,
        pod["nodeSelector"],
        pod["affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"],
    )
    for device, node in resources.items():
        site = _with_device(site, device, node)
    return site


def _with_device(site: Site, device: str, node: Node) -> Site:
    if (site.gpu and "/mig" not in device) or not re.match(_OTHER_DEVICES, device):
        return site
    fault = f"{node.place} asks for {device}, which names no GPU that specplan knows."
    return _unsettled(site, f"{fault} Give --gpu.", "gpu")


def _unsettled(site: Site, text: str, setting: str | None) -> Site:
    return replace(site, unsettled=[*site.unsettled, Unsettled(text, setting)])


def _with_gpu(site: Site, selector: Node, terms: Node) -> Site:
    labels = [(key, [one]) for key, one in selector.entries.items()]
    labels += [
        (one["key"].value, one["values"].items) for one in terms.walk() if one["operator"].value == "In"
    ]
    return _with_labels(site, [(key, values) for key, values in labels if values and is_gpu_label(key)])


def _with_labels(site: Site, labels: Sequence[tuple[str, list[Node]]]) -> Site:
    if not labels:
        return site
    gpus = {gpu_of_label(one.value) for _, values in labels for one in values}
    key, values = labels[0]
    where = f"{values[0].place} {key}"
    if all(len(values) == 1 for _, values in labels):  # one label may name a family, and another its GPU
        gpus = gpus - {None} or gpus
    if len(gpus) == 1 and (gpu := gpus.pop()):
        return replace(site, gpu=Stated(gpu, where))
    named = " or ".join(one.value for one in values)
    return _unsettled(
        site, f"{where} is {named}, which is not one GPU that specplan knows. Give --gpu.", "gpu"
    )


def _mounted(pod: Node, container: Node, maps: dict[str, Node]) -> Iterator[tuple[str, Text]]:
    volumes = {one["name"].value: one["configMap"] for one in pod["volumes"].items}
    for mount in container["volumeMounts"].items:
        volume = volumes.get(mount["name"].value)
        if volume and (data := maps.get(volume["name"].value)):
            paths = {one["key"].value: one["path"].value for one in volume["items"].items}
            for key, content in data.entries.items():
                if not mount["subPath"]:
                    yield f"{mount['mountPath'].value}/{paths.get(key, key)}", content.text
                elif mount["subPath"].value == paths.get(key, key):
                    yield mount["mountPath"].value, content.text


def _unknown(text: Text, name: str, site: Site) -> Text:
    return Text.of(site.files.pinned[name]) if name in site.files.pinned else text.unknown(name)


def _expanded(text: Text, environment: dict[str, Word], site: Site) -> Text:
    """Kubernetes fills in $(NAME). A shell gets any other, and ${NAME} or {{NAME}} may await a template."""

    def meaning(match: re.Match[str], whole: Text) -> Text:
        if match[0] == "$$":
            return whole.read_as("$")
        if match[1] in environment:
            return environment[match[1]].text.through(whole)
        if match[1] and not match[1].isupper():
            return whole
        return _unknown(whole, match[1] or re.sub(r"\W", "", match[2]), site)

    return text.substituted(r"\$\$|\$\((\w+)\)|\{\{([^{}\"]*)\}\}", meaning)


def _words(items: Node, site: Site) -> list[Word]:
    return [Word(_expanded(one.text, dict(site.environment), site), one) for one in items.items]


def _add_list(mapping: Node, key: str, lines: Sequence[Sequence[str]]) -> Edit:
    words = [word for line in lines for word in line]
    return mapping[key].refilled(words) if key in mapping.entries else mapping.addition({key: words})


def _add_variable(container: Node, name: str, value: str) -> Edit:
    entry = {"name": name, "value": value}
    return (
        container["env"].items[-1].followed_by(entry)
        if container["env"].items
        else container.addition({"env": [entry]})
    )


def _key(flag: str, node: Node, text: Text | None = None) -> list[Option]:
    name = node.key.value if node.key else ""
    return [Option(flag, text or node.text, f"{node.place} {name}", node=node)] if node else []


def _stored_model(uri: Node) -> list[Option]:
    """Any other storage is copied to a folder that we cannot see."""
    on_hub = uri.value.startswith("hf://")
    return _key(
        "--model",
        uri,
        uri.text[len("hf://") :].substituted(":", lambda _, colon: colon.read_as("@")) if on_hub else None,
    )


def _vllm(keys: list[Option], arguments: list[Word], site: Site) -> Found:
    server = found_at(EngineName.VLLM, words_of("vllm", "serve"), arguments, site).server
    return Found(replace(server, keys=keys), site)


def _predictor(
    predictor: Node, runtimes: dict[str, Node], maps: dict[str, Node], site: Site
) -> Iterator[Found]:
    """KServe appends the model's arguments to those of its runtime."""
    model, workers = predictor["model"], predictor["workerSpec"]
    site = _site(predictor, model, maps, site)
    arguments, keys = _words(model["args"], site), _stored_model(model["storageUri"])
    keys += _key("--pipeline-parallel-size", workers["pipelineParallelSize"])
    keys += _key("--tensor-parallel-size", workers["tensorParallelSize"])
    kind, written = model["modelFormat", "name"].value.lower(), " ".join(word.value for word in arguments)
    if workers and not workers["pipelineParallelSize"]:
        site = _unsettled(
            site, f"{workers.place} spreads the server over machines, and does not say how. Give --tp.", "tp"
        )
    if runtime := runtimes.get(model["runtime"].value):
        for container in runtime["spec", "containers"].items:
            own = _site(runtime["spec"], container, maps, Site(files=site.files))
            here = replace(site, image=own.image, environment={**own.environment, **site.environment})
            shared = [
                word
                for word in _words(container["args"], here)
                if not (keys and word.value == "--model=/mnt/models")
            ]
            for found in in_container(_words(container["command"], here), [*shared, *arguments], here):
                yield Found(replace(found.server, keys=keys), found.site)
    elif (
        model["runtime"]
        and not model["runtime"].value.startswith("kserve-")
        and kind in ("vllm", "huggingface")
    ):
        raise SpecplanError(
            f"{model['runtime'].place} names the runtime {model['runtime'].value}, which holds the rest of "
            "the command. Put that ServingRuntime in the same file, or give the pod that KServe made."
        )
    elif kind == "vllm":
        yield _vllm(keys, arguments, site)
    elif kind == "huggingface" and not re.search(r"--backend[= ]huggingface", written):
        if site.gpus and site.gpus.value != "0" and not workers:  # this runtime takes every GPU that it sees
            keys.append(Option("--tensor-parallel-size", site.gpus, f"{site.gpus.place} its GPUs"))
            stated = re.search(r"--tensor[-_]parallel[-_]size[= ](\d+)", written)
            if stated and stated[1] != site.gpus.value:
                site = _unsettled(
                    site,
                    f"{site.gpus.place} gives {site.gpus.value} GPUs, but the arguments ask for "
                    f"{stated[1]}. Give --tp.",
                    "tp",
                )
        yield _vllm(keys, arguments, site)


def _llm_service(spec: Node, maps: dict[str, Node], site: Site) -> Iterator[Found]:
    """The server that decodes. KServe's own command takes VLLM_ADDITIONAL_ARGS, and then the arguments."""
    pod, parallelism = spec["template"], spec["parallelism"]
    main = next((one for one in pod["containers"].items if one["name"].value == "main"), pod["main"])
    site = _site(pod, main, maps, site)
    if spec["baseRefs"]:
        site = _unsettled(
            site,
            f"{spec['baseRefs'].place} takes settings from other objects. Give the pod that KServe made.",
            None,
        )
    keys = _stored_model(spec["model", "uri"]) + _key("--enable-lora", spec["model", "lora"], Text.of("true"))
    keys += _key("--kv-transfer-config.kv-role", spec["prefill"], Text.of("kv_consumer"))
    if main["command"]:
        yield from in_container(_words(main["command"], site), _words(main["args"], site), site)
        return
    for name in ("tensor", "pipeline", "data"):
        keys += _key(f"--{name}-parallel-size", parallelism[name])
    keys += _key("--enable-expert-parallel", parallelism["expert"])
    more = site.environment.get("VLLM_ADDITIONAL_ARGS")
    arguments = split(more.text, site.files.variables(site.environment)) if more else []
    yield _vllm(keys, [*arguments, *_words(main["args"], site)], site)


def _production_stack(model: Node, site: Site) -> Found:
    config = model["vllmConfig"]
    keys = (
        _key("--model", model["modelURL"])
        + _key("--revision", model["modelRevision"])
        + _key("--enable-lora", model["enableLoRA"])
    )
    keys += _key("--pipeline-parallel-size", config["pipelineParallelSize"])
    keys += _key("--kv-transfer-config.kv-role", model["lmcacheConfig", "kvRole"])
    for name in _CHART_KEYS:
        keys += _key("--" + re.sub("[A-Z]", lambda letter: f"-{letter[0].lower()}", name), config[name])

    def add_arguments(lines: Sequence[Sequence[str]]) -> Edit:
        words = [word for line in lines for word in line]
        return (
            _add_list(config, "extraArgs", lines)
            if config
            else model.addition({"vllmConfig": {"extraArgs": words}})
        )

    site = replace(
        _with_gpu(_site(model, model, {}, site), model["nodeSelector"], model["nodeSelectorTerms"]),
        image=Text.joined([model["repository"].text, Text.of(":"), model["tag"].text]),
        gpus=model["requestGPU"].text,
        add_arguments=add_arguments,
    )
    site = _with_device(site, model["requestGPUType"].value, model["requestGPUType"])
    return _vllm(keys, _words(config["extraArgs"], site), site)


def _vllm_chart(values: Node, site: Site) -> list[Found]:
    image = values["image"]
    models = [one for one in values["gpuModels"].items if one.value != "TYPE_GPU_USED"]
    site = _with_labels(_site(values, values, {}, site), [("gpuModels", models)] if models else [])
    site = replace(site, image=Text.joined([image["repository"].text, Text.of(":"), image["tag"].text]))
    return in_container(_words(image["command"], site), [], site)
