"""Calls from inside a function that `paddle.jit.to_static` turns into a graph."""

from programs import run, write

PROGRAM = """
    import paddle, xbackend

    def branch(x):
        xb = xbackend.get(like={"x": x})  # the first call, before the backend has loaded
        if xb.is_tensor(x) and xb.describe([x])[0] == ((1,), "float32", "cpu"):
            return xb.move({"x": xb.to_tensor(x)}, dtype="float64")["x"] + 1
        return x - 1

    def read(x):
        return xbackend.get(like=x).to_numpy(x)

    result = paddle.jit.to_static(branch, full_graph=True)(paddle.ones([1]))
    assert (result.item(), result.dtype) == (2, paddle.float64)
    paddle.jit.to_static(read, full_graph=True)(paddle.ones([1]))
"""


def test_graph_values_are_tensors_without_values(tmp_path):
    done = run(write(tmp_path / "program.py", PROGRAM), HOME=tmp_path)
    assert "a tensor has no values yet" in done.output, done.output
