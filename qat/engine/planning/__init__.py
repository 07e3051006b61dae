"""Stage 4: deciding, from the graph, the mapping and the runtime, where the quantizers go."""
