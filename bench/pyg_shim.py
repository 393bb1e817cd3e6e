"""Makes PyG 2.8's layers work on Python 3.15, for the tests and benchmarks. Run jit_shim first."""


def import_pyg_layers():
    """`torch_geometric.nn`, with its call of a private function of `typing` replaced."""
    import torch_geometric

    def evaluate_type(value, names):
        return eval(value, names) if isinstance(value, str) else value

    torch_geometric.inspector.eval_type = evaluate_type
    return torch_geometric.nn
