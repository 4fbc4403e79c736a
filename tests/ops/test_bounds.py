import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def copy_eight(source, target):
    tl.store(target + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter is watched")
@pytest.mark.parametrize(("action", "sizes"), [("load", (7, 8)), ("store", (8, 7))])
def test_one_element_too_far_is_caught(action, sizes):
    with pytest.raises(triton.TritonError, match=f"a {action} is out of bounds"):
        copy_eight[(1,)](*(torch.zeros(8)[:size] for size in sizes))
