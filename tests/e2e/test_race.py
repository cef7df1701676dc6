"""The race in a real server with two ranks, by the real clock."""

from tests.support.checkpoints import make_checkpoint, reference_logprobs
from tests.support.server import serve


def test_two_ranks_serve_and_remember_one_result(tmp_path):
    model, cache = make_checkpoint(tmp_path / "model", "deepseek_v3"), tmp_path / "cache"
    variables = {"MOE_PLUGIN_MODE": "full", "MOE_PLUGIN_TUNING_DIR": str(cache)}
    with serve(model, "--dtype", "float32", "--tensor-parallel-size", "2", **variables) as server:
        layers = server.layers()
        assert (server.logprobs() - reference_logprobs(model)).abs().max() < 1e-4
        assert layers[0]["experts_reason"] in server.log
    # Each rank has its own times, to a tenth of a microsecond, until they agree.
    assert len(layers) == 4 and layers[0]["speed"]
    assert all(layer["speed"] == layers[0]["speed"] for layer in layers)
    assert len(list(cache.rglob("races/*.json"))) == 1
