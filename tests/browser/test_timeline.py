"""Checkpoints, the control run and the export menu, in a real notebook."""

from editors import DIGITS_LAYERS, LIKE_COLAB, show
from playwright.sync_api import expect


def test_an_edit_is_overlaid_compared_and_rewound_and_the_workspace_is_saved(notebook, lab, view):
    name, chart = "<b>good</b>", view.root.locator(".regraft-chart")
    view.train(2, total=2)
    view.open("Timeline")
    view.type("Checkpoint name", name)
    row = view.field("Checkpoints").get_by_role("button", name=f"{name} epoch 2")
    expect(row).to_contain_text(f"{notebook.value('editor.model.count_params()'):,} parameters")
    notebook.run("kept = values(editor.model); editor.remove('hidden_2')")
    view.train(1, total=3)
    view.field(f"Overlay {name}").check()
    view.field("Metric to overlay").select_option("loss")
    then, now = notebook.value("editor.history['loss'][1:]")
    expect(chart.locator("[data-style=run] > span")).to_have_text(["Now", name])
    expect(chart.locator("[data-style=run] > b")).to_have_text([f"{now:.3f}", f"{then:.3f}"])
    expect(chart.locator(".regraft-badge")).to_have_text(["1"])

    view.button(f"Compare {name} with now").click()
    expect(view.field("Comparison").locator("[data-group=removed]")).to_contain_text("hidden_2")
    notebook.run("editor.remove('hidden_3')")
    expect(view.field("Comparison").locator("[data-group=removed]")).to_contain_text("hidden_3")
    view.button("Back").click()
    row.click()
    view.expect_layers(*DIGITS_LAYERS)
    expect(chart).to_have_attribute("data-epochs", "2")
    assert notebook.value("same(values(editor.model), kept)")
    view.button("Undo").click()
    expect(chart).to_have_attribute("data-epochs", "3")

    view.button("Export").click()
    view.type("File name", "../today")
    expect(view.field("Export as").get_by_role("alert")).to_contain_text("a plain file name")
    with notebook.page.expect_download() as download:
        view.type("File name", "today")
    expect(view.field("Export as").get_by_role("status")).to_contain_text("Downloaded today.regraft")
    assert download.value.suggested_filename == "today.regraft" and not list(lab.folder.glob("today*"))
    assert notebook.value(f"regraft.load({str(download.value.path())!r}).checkpoints") == [name]
    notebook.page.keyboard.press("Escape")
    expect(view.button("Export")).to_be_focused()


def test_a_page_downloads_where_a_threads_messages_are_lost_and_keeps_names_as_text(notebook, browser, tmp_path):
    name = "<img src=x onerror=alert(1)>'\"&amp;<!--"
    metric = "</script></style></svg><script>alert(1)</script><img src=x>"
    view = show(notebook, f"keras.Sequential([keras.Input((2,)), layers.Dense(2, name={name!r})], name={name!r})")
    notebook.run(f"editor.freeze({name!r}); editor.log(**{{{metric!r}: 1.0}}); editor.checkpoint({metric!r})")
    notebook.run(LIKE_COLAB)
    view.button("Export").click()
    view.root.get_by_label("(.html)").check()
    with notebook.page.expect_download() as download:
        view.button("Download").click()
    download.value.save_as(file := tmp_path / download.value.suggested_filename)
    with browser.new_context(bypass_csp=True, offline=True) as context:
        page, requests = context.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        expect(page.locator(".graph text").nth(2)).to_have_text(name)
        expect(page.locator("h1")).to_have_text(name)
        expect(page.locator("td").last).to_contain_text(name)
        expect(page.locator("h3")).to_contain_text(name)
        expect(page.locator("figcaption")).to_contain_text(metric)
        expect(page.locator("pre")).to_contain_text(metric)
        expect(page.locator("script, img, [onerror]")).to_have_count(0)
        assert requests == [file.as_uri()]


def test_a_control_run_shows_where_a_background_threads_messages_are_lost(notebook, view):
    notebook.run(LIKE_COLAB)
    view.open("Timeline")
    view.field("Epochs").fill("100000")
    view.button("Run a control").click()
    control, curve = view.field("Control run"), view.root.locator(".regraft-chart [data-style=run] > b").last
    expect(view.root.locator(".regraft-badge")).to_have_text(["C"])
    for _ in range(3):
        expect(curve).not_to_have_text(curve.inner_text())
    view.expect_state("idle")
    view.button("Stop the control run").click()
    expect(control).to_contain_text("stopped after")
    view.button("Remove the control run").click()
    expect(view.root.locator(".regraft-chart canvas")).to_have_count(0)
    assert notebook.value("editor.history") == {}
