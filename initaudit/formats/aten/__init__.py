"""Translation of ATen ops into the op graph, for traced modules and ``.pt2`` programs alike."""
