"""The simulated device finds what a GPU would get wrong, and passes the same code once mended."""

import pytest
import torch


def ones(count=4):
    return torch.ones(count, device="cuda")


def read_from_another_stream(mended):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        values = ones()
    if mended:
        torch.cuda.current_stream().wait_stream(side)
    values.sum()


def free_what_another_stream_reads(mended):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        values = ones()
    torch.cuda.current_stream().wait_stream(side)
    values.sum()
    if mended:
        values.record_stream(torch.cuda.current_stream())
    del values
    with torch.cuda.stream(side):
        ones()


def refill_a_buffer_during_its_upload(mended):
    buffer = torch.ones(4).pin_memory()
    buffer.to("cuda", non_blocking=True)
    if mended:
        torch.cuda.synchronize()
    buffer.zero_()


def free_a_graph_s_input(mended):
    graph, values = torch.cuda.CUDAGraph(), ones()
    with torch.cuda.graph(graph):
        values.sum()
    if not mended:
        del values
    graph.replay()


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (read_from_another_stream, "uses what another writes"),
        (free_what_another_stream_reads, "without record_stream"),
        (refill_a_buffer_during_its_upload, "changes before its upload ends"),
        (free_a_graph_s_input, "freed after its capture"),
    ],
)
def test_a_silent_fault_is_a_hazard(simulated, program, said):
    for mended in (True, False):
        program(mended)
        torch.cuda.synchronize()
        assert [said in hazard for hazard in simulated.hazards] == ([] if mended else [True])
    simulated.reset()


def test_a_download_holds_garbage_until_it_is_waited_for(simulated):
    found = ones().to("cpu", non_blocking=True)
    assert found.isnan().all()
    torch.cuda.synchronize()
    assert found.tolist() == [1] * 4 and simulated.waits.total() == 1


def test_a_graph_keeps_python_s_numbers_and_refuses_to_wait(simulated):
    graph, values, step = torch.cuda.CUDAGraph(), ones(1), 1
    with torch.cuda.graph(graph):
        values += step
        with pytest.raises(torch.AcceleratorError, match="capturing"):
            values.item()
    step = 100
    graph.replay()
    assert values.item() == 2


def test_what_a_gpu_raises_is_raised(simulated):
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(4)
    simulated.machine.memory = torch.cuda.memory_allocated() + 1000
    with pytest.raises(torch.OutOfMemoryError):
        ones(1000)
