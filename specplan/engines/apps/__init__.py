"""Desktop apps that run llama.cpp inside them. Each has its costs, and settings of its own."""
