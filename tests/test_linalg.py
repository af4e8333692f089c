import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

from mlnood import linalg
from mlnood.baselines import KNN
from mlnood.baselines.gaussian import scatter


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    limits = [library["num_threads"] for library in threadpool_info()]
    yield
    assert [library["num_threads"] for library in threadpool_info()][: len(limits)] == limits
    torch.set_num_threads(before)


def test_a_scatter_shared_among_threads_is_the_plain_one(threads, device):
    generator = torch.Generator().manual_seed(0)
    rows, centres = (torch.randn(n, 5, generator=generator).to(device) for n in (7001, 3))
    labels = torch.arange(7001, device=device) % 3
    centred = (rows - centres[labels]).double()
    plain = centred.T @ centred / 7001
    torch.testing.assert_close(scatter(rows, centres, labels), plain, rtol=1e-5, atol=1e-6)


def test_neighbours_found_by_several_threads_are_the_plain_ones(threads):
    bank, rows = (np.random.default_rng(n).normal(size=(n, 8)) for n in (5003, 1500))
    unit = [torch.nn.functional.normalize(torch.from_numpy(x)) for x in (rows, bank)]
    found = KNN(k=5).fit({"features": bank}).score({"features": rows})
    np.testing.assert_allclose(found, torch.cdist(*unit).kthvalue(5).values, atol=1e-5)


@pytest.mark.parametrize("width", [5, 64, 333])
@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone])
def test_grouped_top_k_agrees_with_sorting(width, convert):
    values = torch.randint(200, (20, width), generator=torch.Generator().manual_seed(0)).float()
    largest, columns = map(torch.as_tensor, linalg.top_k(convert(values), 3, group=8))
    assert torch.equal(largest.sort().values, values.sort().values[:, -3:])
    assert torch.equal(values.gather(1, columns), largest)
    assert all(len(set(row)) == 3 for row in columns.tolist())


@pytest.mark.parametrize("rows", [1, 3000])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_small_and_large_products_are_the_plain_ones(rows, mode):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(n, 140, generator=generator)[:, ::2] for n in (rows, 50))
    bias = torch.randn(50, generator=generator)
    plain = (left.double() @ right.double().T).float()
    with mode():
        torch.testing.assert_close(
            linalg.linear(left, right, bias), plain + bias, rtol=0, atol=1e-4
        )
        torch.testing.assert_close(linalg.product(left, right.T), plain, rtol=0, atol=1e-4)


@pytest.mark.parametrize("bounds", [0, 1, 7, 8, 290])
def test_many_values_are_placed_as_by_a_binary_search(bounds):
    generator = torch.Generator().manual_seed(0)
    rising = torch.randint(99, (3, bounds), generator=generator).double().sort().values
    rising[0, bounds // 2 :] = torch.inf  # a shorter row
    values = torch.randint(-1, 101, (3, 2000), generator=generator).double()
    expected = torch.searchsorted(rising, values, right=True)
    assert torch.equal(linalg.count_up_to(rising, values), expected)
