from tests.engine.children import child_process


def gpu(name, backend, integrated=False):
    return {"name": name, "backend": backend, "gpu": True, "integrated": integrated}


def choose(wanted, found):
    from expertd.engine.worker.loading.devices import _choose

    return _choose(wanted, found)


def test_a_card_that_two_backends_see_is_chosen_once():
    cuda = [gpu("CUDA0", "CUDA"), gpu("CUDA1", "CUDA")]
    vulkan = [gpu("Vulkan0", "Vulkan", integrated=True), gpu("Vulkan1", "Vulkan"), gpu("Vulkan2", "Vulkan")]
    with child_process() as child:
        assert child.submit(choose, ["auto"], cuda + vulkan).result() == cuda
        assert child.submit(choose, ["auto"], vulkan).result() == vulkan[1:]
        assert child.submit(choose, ["cuda0", "vulkan2"], cuda + vulkan).result() == [cuda[0], vulkan[2]]
