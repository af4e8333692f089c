import shlex

from PIL import Image

import mlnood


def test_the_demo_and_the_commands_that_it_suggests(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("demo")
    text = " ".join(result.out.split())
    assert result.status == 0 and "synthetic" in text
    assert "blue stop sign: OUTLIER" in text and "color = red would satisfy the rules" in text
    assert Image.open("demo-output/demo.png").width > 1000

    monkeypatch.chdir("demo-output")
    score = mlnood.Detector.load("signs.mlnood").score
    for kind in ("wrong_color", "wrong_shape", "unknown_symbol", "no_sign"):
        assert mlnood.evaluate(score("test.npz"), score(f"ood-{kind}.npz")).auroc > 0.95
    lines = [line for line in result.out.splitlines() if line.startswith("     mlnood ")]
    results = [cli(*shlex.split(line)[1:]) for line in lines]
    assert [each.status for each in results] == [0] * len(lines)
    assert "blue-stop-sign.png: OUTLIER" in results[0].out


def test_the_demo_writes_over_nobodys_files(cli, tmp_path):
    (tmp_path / "train.npz").write_text("mine")
    result = cli("demo", "-o", tmp_path)
    assert result.status == 1 and "already holds other files" in result.err
    assert (tmp_path / "train.npz").read_text() == "mine"
