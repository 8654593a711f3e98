import shutil
import threading
from dataclasses import replace

import pytest
import skills_ref
from playwright.sync_api import expect

from skillforge.assistant.api import from_upload
from skillforge.assistant.retrieval import not_for
from skillforge.core.errors import InputError
from skillforge.skills.skill import Attachment
from tests.support.assistant import ASK_COMMIT, COMMITS, role_of, tutor
from tests.support.mock_openai import Response, error, stream

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda fault: faults.append(fault))
    page.on("request", lambda request: faults.append(request) if "//127.0.0.1" not in request.url else None)
    yield page
    assert not faults and not page.locator("img").count()
    page.close()


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    page.get_by_label("Message").fill(text)
    click(page, "Send")


def test_a_chat_shows_what_was_learned_and_used_and_takes_feedback(web, page, assistant, upstream):
    page.goto(str(web.base_url))
    send(page, f"For writing commit messages, always add {MARKUP}")
    expect(page.locator("#learned")).to_contain_text("added writing commit messages 0.1.0")
    click(page, "New chat")
    send(page, ASK_COMMIT)
    expect(page.locator("#used")).to_contain_text(MARKUP)
    expect(page.locator(".assistant")).to_contain_text(MARKUP)
    click(page, "Bad")
    expect(page.get_by_role("button", name="Bad")).to_have_attribute("aria-pressed", "true")
    assert [(skill.successes, skill.uses) for skill in assistant.store.library()] == [(0, 1)]
    page.reload()
    expect(page.locator(".bubble")).to_contain_text([ASK_COMMIT, MARKUP])
    expect(page.locator("#used")).to_contain_text(MARKUP)
    expect(page.get_by_role("button", name="Bad")).to_have_attribute("aria-pressed", "true")
    assistant.store.add("default", replace(COMMITS, name="Tone", principle="Shout.", tags=("always",)))
    send(page, "And another")
    expect(page.locator(".rating")).to_have_count(2)
    assert len([each for each in upstream.requests if role_of(each) == "chat"][-1]["messages"]) == 4
    click(page, "Bad")
    click(page, "Blame Tone")
    expect(page.get_by_role("button", name="Blame Tone")).to_have_attribute("aria-pressed", "true")
    assert [skill.uses for skill in assistant.store.library()] == [1, 1]
    upstream.script = [error(429, "slow down")]
    send(page, "Another")
    expect(page.get_by_role("status")).to_have_text("slow down")
    expect(page.get_by_label("Message")).to_have_value("Another")


def test_skills_are_browsed_edited_compared_restored_and_moved(web, page, assistant, tmp_path):
    assistant.store.add("default", COMMITS)
    (tmp_path / "more.csv").write_text(f"id,name,principle\na/b?c,Poems {MARKUP},Make poems rhyme.")
    page.goto(f"{web.base_url}/#skills")
    page.locator("#file").set_input_files(tmp_path / "more.csv")
    click(page, "Import these")
    expect(page.locator("#list li")).to_have_count(2)
    page.get_by_label("Search skills").fill("commit")
    expect(page.locator("#list li").first).to_contain_text(COMMITS.name)
    page.get_by_label("Search skills").fill("")
    page.get_by_role("link", name="Poems").click()
    page.get_by_label("Instructions").fill("Make poems scan.")
    click(page, "Save")
    click(page, "Changes")
    expect(page.locator("#diff del, #diff ins")).to_have_text(["rhyme", "scan"])
    click(page, "Delete")
    expect(page.locator("#list")).to_contain_text("deleted")
    click(page, "Restore")
    expect(page.get_by_role("status")).to_have_text("Restored as version 0.1.2.")
    expect(page.get_by_label("Instructions")).to_have_value("Make poems rhyme.")
    click(page, "New")
    page.get_by_label("Name").fill("Recipes")
    page.get_by_label("Instructions").fill("Use grams.")
    click(page, "Save")
    expect(page.locator("#list li")).to_have_count(3)
    for button in ("Export JSON", "Export zip"):
        with page.expect_download() as download:
            click(page, button)
        exported, _ = from_upload(download.value.suggested_filename, download.value.path().read_bytes())
        assert list(exported.library) == list(assistant.store.library())
    shutil.unpack_archive(download.value.path(), tmp_path / "out", "zip")
    assert [skills_ref.validate(folder) for folder in (tmp_path / "out").glob("[!.]*")] == [[]] * 3


def test_an_import_is_shown_before_it_is_made(web, page, assistant, tmp_path):
    own = assistant.store.add("default", COMMITS)
    (tmp_path / "more.csv").write_text(f"name,principle\n{own.name},Write essays.\n{MARKUP},Rhyme.")
    page.goto(f"{web.base_url}/#skills")
    page.locator("#file").set_input_files(tmp_path / "more.csv")
    expect(page.get_by_role("dialog")).to_contain_text("add 2, change 0 and skip 0")
    click(page, "Cancel")
    assert list(assistant.store.library()) == [own]
    page.locator("#file").set_input_files(tmp_path / "more.csv")
    page.locator("#on-clash").select_option("replace")
    expect(page.get_by_role("dialog")).to_contain_text("add 1, change 1 and skip 0")
    click(page, "Import these")
    expect(page.get_by_role("status")).to_contain_text("Added 1, changed 1")
    assert assistant.store.get("default", own.id).principle == "Write essays."


def test_a_file_that_is_chosen_as_the_last_one_is_dismissed_is_shown(web, page, tmp_path):
    (tmp_path / "first.csv").write_text("name,principle\nEssays,Write essays.")
    page.goto(f"{web.base_url}/#skills")
    page.locator("#file").set_input_files(tmp_path / "first.csv")
    expect(page.get_by_role("dialog")).to_contain_text("Import first.csv")
    page.evaluate(
        """() => {
          document.getElementById("import-cancel").click();
          const input = document.getElementById("file"), chosen = new DataTransfer();
          chosen.items.add(new File(["name,principle\\nPoems,Rhyme."], "second.csv"));
          input.files = chosen.files;
          input.dispatchEvent(new Event("change"));
        }"""
    )
    expect(page.get_by_role("dialog")).to_contain_text("Import second.csv")


def test_unsaved_text_outlasts_other_pages_a_reload_and_a_change_made_meanwhile(web, page, assistant):
    skill = assistant.store.add("default", COMMITS)
    assistant.store.add("default", replace(COMMITS, name="Other"))
    page.goto(f"{web.base_url}/#skills/{skill.id}")
    page.get_by_label("Instructions").fill("Half a thought")
    page.get_by_role("link", name="Other").click()
    expect(page.get_by_label("Instructions")).to_have_value(COMMITS.principle)
    expect(page.locator("#list")).to_contain_text("unsaved")
    page.get_by_role("link", name="Chat").click()
    page.get_by_label("Message", exact=True).fill("Half a question")
    page.reload()
    expect(page.get_by_label("Message", exact=True)).to_have_value("Half a question")
    page.goto(f"{web.base_url}/#skills/{skill.id}")
    expect(page.get_by_label("Instructions")).to_have_value("Half a thought")
    assistant.store.edit("default", replace(skill, when_to_apply="Commits"))
    click(page, "Save")
    expect(page.get_by_role("status")).to_contain_text("has changed to version 0.1.1")
    click(page, "Save")
    expect(page.get_by_role("status")).to_have_text("Saved version 0.1.2.")
    saved = assistant.store.get("default", skill.id)
    assert (saved.principle, saved.when_to_apply) == ("Half a thought", "Commits")
    page.get_by_label("Instructions").fill("Never mind")
    click(page, "Discard changes")
    expect(page.get_by_label("Instructions")).to_have_value("Half a thought")


def test_a_double_click_saves_once_and_a_search_says_when_it_finds_nothing(web, page, assistant):
    page.goto(f"{web.base_url}/#skills")
    click(page, "New")
    for label, text in {"Name": "Tone", "Instructions": "Be kind.", "Tags": "always, style"}.items():
        page.locator("#editor").get_by_label(label).fill(text)
    page.get_by_label("Requests that should not").fill("Tone my arms")
    page.get_by_role("button", name="Save").dblclick()
    expect(page.get_by_role("status")).to_have_text("Saved version 0.1.0.")
    assert [(skill.tags, not_for(skill)) for skill in assistant.store.library()] == [
        (("always", "style"), ("Tone my arms",))
    ]
    page.get_by_label("Search skills").fill("zebra")
    expect(page.locator("#nothing")).to_have_text("No skill matches “zebra”.")
    page.get_by_label("Search skills").fill("kin")
    expect(page.locator("#list li")).to_have_count(1)


def test_a_search_lists_every_match_and_a_changed_file_shows(web, page, assistant):
    first = replace(COMMITS, id="c", files=(Attachment("run.sh", b"echo old"),))
    second = replace(first, files=(Attachment("logo.png", b"\0"), Attachment("run.sh", b"echo new")))
    habits = [replace(COMMITS, id=f"h{n}", name=f"Habit {n}", principle=f"Zig {n}.") for n in range(31)]
    assistant.store.import_skills("default", [first, *habits])
    assistant.store.edit("default", second)
    page.goto(f"{web.base_url}/#skills/c")
    click(page, "Changes")
    expect(page.locator("#diff del, #diff ins")).to_contain_text(["file logo.png", "old", "new"])
    page.get_by_label("Search skills").fill("zig")
    expect(page.locator("#list li")).to_have_count(31)


def test_stop_keeps_what_has_come_and_ends_the_upstream_request(web, page, upstream):
    ended = threading.Event()

    def endless():
        try:
            while not upstream.closing.wait(0.05):
                yield stream(["more "]).chunks[0]
        finally:
            ended.set()

    upstream.script = lambda body: Response(chunks=endless()) if role_of(body) == "chat" else tutor(body)
    page.goto(str(web.base_url))
    send(page, "Count forever")
    expect(page.locator(".assistant")).to_contain_text("more")
    click(page, "Stop")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert ended.wait(20) and "more" in page.locator(".assistant").inner_text()


def test_with_keys_the_page_asks_for_one(keyed, page):
    page.goto(keyed[1])
    for key, shown in (("wrong", "not accepted"), ("“bob-secret”", "holds “"), ("bob-secret", "bob · mock")):
        page.get_by_label("Your key").fill(key)
        click(page, "Sign in")
        expect(page.locator("body")).to_contain_text(shown)
    page.get_by_label("Message").fill("Half a question")
    page.once("dialog", lambda dialog: dialog.dismiss())
    click(page, "Sign out")
    expect(page.get_by_label("Message")).to_have_value("Half a question")
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Sign out")
    expect(page.get_by_label("Your key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("a.zip", "not a readable zip"), ("../a.csv", "header"), ("a", "ending")]
)
def test_a_bad_upload_is_refused_under_its_own_name(name, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        from_upload(name, b"text")


def test_a_nameless_upload_is_named_after_its_file():
    names = [
        skill.id
        for name in ("SQL style.md", "../mail.md")
        for skill in from_upload(name, b"Be brief.")[0].library
    ]
    assert names == ["sql-style", "mail"]
