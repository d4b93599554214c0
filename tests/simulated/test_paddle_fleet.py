"""Fleet's own wrappers, which Paddle builds only on accelerators."""

import sys

from programs import write
from xbackend.testing._local_jobs import rank_environments, run_together

JOB = """
    import paddle, xbackend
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


def test_unwrap_knows_them(tmp_path):
    command = [sys.executable, str(write(tmp_path / "job.py", JOB))]
    names = "GroupShardedStage2 GroupShardedStage3 TensorParallel ShardingParallel PipelineParallel"
    for rank in run_together(command, rank_environments(2), cwd=tmp_path):
        assert names in rank.output, rank.output
