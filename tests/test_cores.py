import multiprocessing
import os
import threading

import pytest
import torch
from signs import RULES, signs

from mlnood import Detector, Rules
from mlnood.cores import in_threads, one_core


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_each_part_gets_one_core_and_the_caller_keeps_all(three_threads):
    found = in_threads(lambda _: (torch.get_num_threads(), threading.get_ident()), range(6))
    assert {threads for threads, _ in found} == {1}
    assert threading.get_ident() not in {thread for _, thread in found}
    with pytest.raises(ZeroDivisionError), one_core():
        raise ZeroDivisionError
    assert torch.get_num_threads() == 3


def test_scores_do_not_depend_on_the_number_of_cores(three_threads):
    detector, rows = Detector(Rules.parse(RULES)).fit(signs(100, 0)), signs(20_000, 1)
    in_pieces = detector.score(rows), detector.assess(rows).score
    with one_core():
        whole = detector.score(rows)
    torch.testing.assert_close(in_pieces, (whole, whole), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
def test_a_forked_process_gets_threads_of_its_own(three_threads):
    assert in_threads(abs, [-1, -2]) == [1, 2]
    child = multiprocessing.get_context("fork").Process(target=in_threads, args=(abs, [-1, -2], 3))
    child.start()
    child.join(30)
    status = child.exitcode
    child.kill()
    assert status == 0
