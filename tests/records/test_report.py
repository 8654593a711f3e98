import subprocess
import sys
from xml.etree import ElementTree

import pytest

from skillforge.cli.main import main
from skillforge.records.folder import RunFolder, open_run
from skillforge.records.log import RunLog
from skillforge.records.report import write_report
from tests.support.recorded_run import MARKUP, NO_WANDB, skill_row, write_run

PNG = b"\x89PNG"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return [write_run(root / "lift", lift=True), write_run(root / "_<i>$x^$", seed=1, steps=2)]


@pytest.fixture(scope="module")
def report(runs):
    return write_report(runs, runs[0].parent)


@pytest.fixture
def visit(browser):
    """Whatever a test does, the page may log no error and request nothing but itself."""
    page, problems, opened = browser.new_page(offline=True), [], []
    page.set_default_timeout(15_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url in opened or problems.append(request.url))

    def go(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield go
    page.close()
    assert problems == []


def choose(page, skill):
    page.click(f'#rows tr[data-id="{skill}"]')
    return page.locator("#detail")


def open_episode(detail):
    detail.locator("summary").first.click()
    detail.locator("details[open] .reply").first.wait_for()


def listed(page):
    return page.locator("#rows tr").evaluate_all("rows => rows.map((row) => row.dataset.id)")


def test_page_shows_results_counts_and_every_figure(visit, report):
    page = visit(report)
    assert page.inner_text(".result.final").split() == ["87.5%", "77.5%", "to", "97.5%"]
    assert [page.inner_text(f".tile.{name} strong") for name in ("retired", "pre-retired", "in-rl")] == [
        "5",
        "1",
        "4",
    ]
    names = page.locator("figure:visible").evaluate_all("all => all.map((figure) => figure.dataset.name)")
    assert {"success", "validation_success", "library", "fitness", "obsolescence", "effects"} <= set(names)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")


def test_skills_can_be_searched_filtered_and_sorted(visit, report, runs):
    skills = open_run(runs[0]).snapshots()[-1].skills
    page = visit(report)
    page.fill("#search", "FRIDGE room")
    assert listed(page) == [skill.id for skill in skills if "fridge" in skill.principle] != []
    page.fill("#search", "pre_retirement")
    assert listed(page) == ["s0"]
    page.fill("#search", "")
    page.select_option("#state", "retired")
    page.dblclick("[data-sort=uses]")
    retired = sorted((skill for skill in skills if skill.state == "retired"), key=lambda skill: -skill.uses)
    assert listed(page) == [skill.id for skill in retired]


def test_skill_shows_its_curves_diff_family_fate_and_episodes(visit, report, runs):
    run = open_run(runs[0])
    skills = run.snapshots()[-1].skills
    child = next(s for s in skills if s.generation == 1 and s.warm and "names it" in s.principle)
    detail = choose(visit(report), child.id)
    assert "".join(detail.locator("del").all_text_contents()) == " before you move on"
    assert "".join(detail.locator("ins").all_text_contents()) == " only when the task names it"
    warm = [row for snapshot in run.snapshots() for row in snapshot.skills if row.id == child.id and row.warm]
    assert detail.locator(".track").count() == 2
    assert (
        detail.locator(".track")
        .first.locator("title")
        .last.text_content()
        .endswith(f"{warm[-1].fitness:.2f}")
    )
    assert "born by mutation" in detail.locator(".timeline").inner_text()
    assert f"Shown in {child.uses} (" in detail.locator(".exposure").inner_text()
    open_episode(detail)
    assert detail.locator("details[open] .reply").all_inner_texts() == ["go to shelf 0", "go to shelf 1"]
    detail.locator(".family button").first.click()
    assert f"{child.parent} · generation 0" in detail.inner_text()


def test_markup_in_a_skill_an_observation_or_a_name_shows_as_text(visit, report):
    page = visit(report)
    detail = choose(page, "s1")
    open_episode(detail)
    assert detail.locator("h3").inner_text() == MARKUP
    assert detail.locator("details[open] .text").first.inner_text().startswith(MARKUP)
    assert page.locator("#results tbody th").all_inner_texts() == ["lift", "_<i>$x^$"]
    assert page.locator("b, i, img[src=x]").count() == 0


def test_another_run_can_be_chosen(visit, report):
    page = visit(report)
    page.select_option("#run", index=1)
    assert page.inner_text("#found") == "10 of 10"
    assert page.locator(".tile.retired:visible strong").inner_text() == "1"
    assert not page.is_visible("th.effect")


@pytest.mark.parametrize(("kind", "start"), [("svg", b"<?xml"), ("png", PNG)])
def test_figure_downloads_from_the_page(visit, report, kind, start):
    page = visit(report)
    with page.expect_download() as download:
        page.click(f"[data-name=library] [data-save={kind}]")
    assert download.value.suggested_filename == f"library.{kind}"
    assert download.value.path().read_bytes().startswith(start)


def test_run_in_progress_is_reported_from_its_first_moment(visit, tmp_path):
    with RunFolder.claim(tmp_path, resume=False) as folder:
        assert "no skills" in visit(write_report([tmp_path], tmp_path)).inner_text("#detail")
        folder.write_config({"grpo": {"steps": 9}})
        with RunLog(folder, NO_WANDB) as log:
            log.snapshot("pre_retirement", 0, [skill_row("a", parent="b"), skill_row("b", parent="a")])
            log.metrics("rl", 1, {"success": 0.5})
            with (tmp_path / "metrics.jsonl").open("a") as file:
                file.write('{"stage": "rl", "step": 2, "succ')
            page = visit(write_report([tmp_path], tmp_path))
    assert "1 of 9" in page.inner_text("#results")
    assert listed(page) == ["a", "b"]


def test_command_saves_figures_with_the_runs_overlaid(runs, tmp_path):
    main(["report", *map(str, runs), "--out", str(tmp_path / "both.html"), "--figures", str(tmp_path)])
    labels = [text.text for text in ElementTree.parse(tmp_path / "success.svg").findall(".//{*}text")]
    assert {"lift", "<i>$x^$"} <= set(labels)
    assert (tmp_path / "1-lift-library.svg").exists()


def test_commands_import_neither_torch_nor_code_that_the_run_names(tmp_path):
    with RunFolder.claim(tmp_path / "run", resume=False) as folder, RunLog(folder, NO_WANDB) as log:
        folder.write_config({"env": {"name": "theirs:Environment"}})
        log.metrics("rl", 1, {"success": 1.0})
    (tmp_path / "theirs.py").write_text("raise SystemExit(9)")
    code = (
        "import sys; from skillforge.cli.main import main; main(['export', 'run']);"
        "main(['report', 'run', '--figures', '.', '--format', 'PNG']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "success.png").read_bytes().startswith(PNG)
    assert "theirs:Environment" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("command", ["report", "export"])
def test_folder_that_is_no_run_exits_with_2_and_is_left_empty(tmp_path, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main([command, str(tmp_path)])
    assert "not a run folder" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
