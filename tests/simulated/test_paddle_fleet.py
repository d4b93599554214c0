"""Fleet's own wrappers, which Paddle builds only on accelerators."""

import sys

from programs import write
from xbackend.testing._local_jobs import rank_environments, run_together

JOB = """
    import numpy as np, paddle, xbackend
    from paddle.distributed import fleet
    from paddle.distributed.fleet import meta_parallel
    from paddle.distributed.sharding import group_sharded_parallel

    xb = xbackend.get("paddle")
    xb.setup()
    seen = []

    def check(model, wrapper):
        assert wrapper is not model and xb.unwrap(wrapper) is model, type(wrapper)
        seen.append(type(wrapper).__name__)

    for level in ("os_g", "p_g_os"):
        model = paddle.nn.Linear(2, 2)
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        check(model, group_sharded_parallel(model, optimizer, level)[0])

    model, source = paddle.nn.Linear(16, 16), {"weight": np.arange(256.0).reshape(16, 16)}
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    sliced = group_sharded_parallel(model, optimizer, "p_g_os", segment_size=99)[0]
    assert model.weight.fw_storage.shape[0] < 256
    xbackend.load_weights(sliced, source | {"bias": np.zeros(16)}, layout="torch")
    xbackend.save_weights(sliced, "sliced.safetensors")
    assert (xbackend.read_weights("sliced.safetensors")["weight"] == source["weight"]).all()
    assert sliced(paddle.ones([1, 16])).tolist() == [source["weight"].sum(1).tolist()]

    for dtype in ("bfloat16", "float16"):
        model = paddle.amp.decorate(paddle.nn.Linear(16, 16), level="O2", dtype=dtype)
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters(), multi_precision=True)
        sliced = group_sharded_parallel(model, optimizer, "p_g_os", segment_size=99)[0]
        xbackend.load_weights(sliced, source | {"bias": np.ones(16)}, layout="torch")
        xbackend.save_weights(sliced, "half.safetensors")
        assert (xbackend.read_weights("half.safetensors")["weight"] == source["weight"]).all()
    master = optimizer._master_weights[model.weight.fw_storage.name]
    assert master.tolist()[:128] == source["weight"].T.reshape(2, 128)[xb.rank].tolist()
    assert optimizer._master_weights[model.bias.name].tolist() == [1] * 16

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    groups = fleet.get_hybrid_communicate_group()
    for kind in (meta_parallel.TensorParallel, meta_parallel.ShardingParallel):
        model = paddle.nn.Linear(2, 2)
        check(model, kind(model, groups, strategy=strategy))
    layers = [meta_parallel.LayerDesc(paddle.nn.Linear, 2, 2) for _ in range(2)]
    model = meta_parallel.PipelineLayer(layers, num_stages=2)
    check(model, fleet.distributed_model(model))
    print(*seen)
"""


def test_they_are_unwrapped_and_their_slices_are_read_and_written(tmp_path):
    command = [sys.executable, str(write(tmp_path / "job.py", JOB))]
    names = "GroupShardedStage2 GroupShardedStage3 TensorParallel ShardingParallel PipelineParallel"
    for rank in run_together(command, rank_environments(2), cwd=tmp_path):
        assert names in rank.output, rank.output
