"""Steering and watching training from the page."""

import re

import pytest
from editors import show
from lab import until
from playwright.sync_api import expect


def train_on(view):
    view.field("Epochs").fill("1000000")
    view.button("Train").click()
    view.expect_state("training")


def goes_on(notebook, batches=5):
    notebook.until(f"steps(editor) > {notebook.value('steps(editor)')} + {batches}")


def pixels(picture):
    return picture.evaluate("canvas => canvas.toDataURL()")


def test_twenty_edits_land_while_training_runs(notebook, view):
    train_on(view)
    for number in range(4):
        notebook.run("steps_before = steps(editor)")
        view.add("between hidden_1 and hidden_2", "Dense", units=20)
        expect(view.field("Layer settings")).to_be_visible()
        view.type("units", 24 + number)
        expect(view.layer("dense")).to_contain_text(f"(None, {24 + number})")
        view.button("Freeze").click()
        view.type("name", "extra")
        view.layer("extra").click()
        notebook.page.keyboard.press("Delete")
        expect(view.layer("extra")).to_have_count(0)
        notebook.until("steps(editor) > steps_before + 5")
    view.open("History")
    expect(view.field("Edits").get_by_role("button")).to_have_count(21)
    view.expect_state("training")
    expect(view.root.locator(".regraft-status")).to_contain_text(re.compile(r"(h|min) left"))
    view.button("Stop").click()
    view.expect_state("idle")
    expect(view.root.get_by_role("alert")).to_have_count(0)
    losses = notebook.value("editor.wait() or editor.history['loss']")
    assert losses[-1] < losses[0]
    expect(view.root.locator(".regraft-chart")).to_have_attribute("data-epochs", str(len(losses)))


def test_step_trains_one_batch_and_pause_holds(notebook, view):
    view.field("Epochs").fill("1000000")
    for count in (1, 2, 3):
        view.button("Step").click()
        expect(view.root.locator(".regraft-status")).to_contain_text(f"batch {count} of 8")
        assert notebook.value("steps(editor)") == count
    view.button("Train").click()
    goes_on(notebook)
    view.button("Pause").click()
    view.expect_state("paused")
    assert notebook.run("held = steps(editor); time.sleep(0.3)", "steps(editor) == held")


def test_the_settings_change_while_training_runs(notebook, view):
    train_on(view)
    view.type("Learning rate", "2e-2")
    view.field("Optimizer").select_option("SGD")
    view.type("Batch size", 128)
    view.field("Repair").click()
    view.field("Loss").select_option("CategoricalCrossentropy")
    expect(view.root.get_by_role("alert")).to_contain_text("Cannot use CategoricalCrossentropy")
    expect(view.field("Loss")).to_have_value("SparseCategoricalCrossentropy")
    expect(view.field("Epoch progress")).to_have_attribute("max", "2")
    goes_on(notebook)
    state = "(type(editor.optimizer).__name__, round(editor.learning_rate, 6), editor.batch_size, editor.repair)"
    assert notebook.value(state) == ("SGD", 0.02, 128, False)
    notebook.run("editor.learning_rate = 0.5; editor.repair = True")
    expect(view.field("Learning rate")).to_have_value("0.5")
    expect(view.field("Repair")).to_be_checked()


def test_regression_shows_predicted_against_true_and_takes_another_loss(notebook):
    view = show(notebook, "keras.Sequential([keras.Input((64,)), layers.Dense(1)]), (data[0], data[0].mean(1) + 0.5)")
    expect(view.field("Predicted against true")).to_be_visible()
    train_on(view)
    view.field("Loss").select_option("Huber")
    goes_on(notebook)
    assert notebook.value("editor.model.loss.name") == "huber_loss"
    expect(view.root.locator("figcaption")).to_contain_text("mae")


def test_new_heads_choose_their_labels_and_train(notebook, view):
    for count, units in enumerate((10, 64, 3), 2):
        view.button("Fit to view").click()
        view.wire("hidden_2", {"x": 6, "y": 200})
        view.add(None, "Dense", units=units)
        view.button("Make it an output").click()
        expect(view.root.locator(".regraft-output-setup")).to_have_count(count)
    _, second, decoder, spare = notebook.value("list(editor.model.output_names)")
    expect(view.field("Labels of out")).to_have_value("y")
    expect(view.field(f"Labels of {second}")).to_have_value("choose…")
    expect(view.field("Training settings")).to_contain_text(f'"{spare}" has no labels yet')
    view.keep_picture("labels-open")
    view.field(f"Labels of {second}").select_option("y")
    expect(view.field(f"Loss of {second}")).to_have_value("SparseCategoricalCrossentropy")
    view.field(f"Loss of {decoder}").select_option("Huber")
    view.field(f"Labels of {decoder}").select_option("x (the input)")
    view.field(f"Labels of {spare}").select_option("y")
    expect(view.field("Training settings")).to_contain_text(f'data does not fit: "{spare}"')
    view.field(f"Labels of {spare}").select_option("none")
    expect(view.root.locator(".regraft-misfit")).to_have_count(0)
    view.train(2, total=2)
    assert {"out_accuracy", f"{second}_accuracy", f"val_{decoder}_loss"} <= set(notebook.value("editor.history"))
    assert notebook.value("editor.model.loss[2].name") == "huber_loss"
    expect(notebook.page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    view.keep_picture("labels-trained")


def test_the_chart_marks_edits_and_gives_values_on_hover(notebook, view):
    view.train(2, total=2)
    notebook.run("editor.remove('hidden_2')")
    view.train(2, total=4)
    expect(view.root.locator(".regraft-mark")).to_have_text('Remove "hidden_2"')
    history, legend = notebook.value("editor.history"), view.root.locator(".regraft-chart figcaption")
    expect(legend).to_contain_text(f"val_loss {history['val_loss'][3]:.3f}")
    expect(legend).to_contain_text("batch loss")
    plot = view.root.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] / 4.16, "y": 20})
    expect(legend).to_contain_text(f"val_loss {history['val_loss'][0]:.3f}")
    linear = pixels(view.root.locator(".uplot canvas"))
    view.button("Log scale").click()
    until(lambda: pixels(view.root.locator(".uplot canvas")) != linear)

    sizes = notebook.value("(lambda m: [m.live_bytes, m.cached_bytes, m.optimizer_bytes])(editor.memory())")
    live, cached, optimizer = (f"{size / 1024:.3g} KiB" for size in sizes)
    expect(view.field("Memory")).to_have_text(f"cpu:0 live {live} cached {cached} optimizer {optimizer}")


def test_a_classifier_shows_its_confusion_matrix_and_samples(notebook, view):
    view.train(2, total=2)
    view.open("Results")
    notebook.run("from sklearn.metrics import confusion_matrix; guesses = editor.predict(data[0]).argmax(1)")
    counts = notebook.value("confusion_matrix(data[1], guesses).ravel().tolist()")
    expect(view.field("Confusion matrix").locator("tbody td")).to_have_text([str(count or "") for count in counts])
    sample = view.field("Sample predictions").get_by_role("button").last
    row, guess, truth = map(int, re.findall(r"\d+", sample.get_attribute("aria-label")))
    assert notebook.value(f"(int(guesses[{row}]), int(data[1][{row}]))") == (guess, truth)


def test_the_decision_boundary_moves_during_a_foreground_fit_in_the_cell_that_shows_it(notebook, tmp_path):
    show(notebook)
    notebook.run("editor.close()")
    notebook.run_cell(
        0,
        "model = keras.Sequential([keras.Input((2,)), layers.Dense(8, 'tanh'), layers.Dense(2, 'softmax')])\n"
        "editor = regraft.Editor(model, moons)\ndisplay(editor)\n"
        f"end = lambda epoch, logs: pathlib.Path({str(tmp_path)!r}, 'end').exists() and editor.stop()\n"
        "editor.fit(epochs=10**6, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end)]);",
    )
    try:
        boundary, seen = notebook.view().field("Decision boundary"), set()
        until(lambda: seen.add(pixels(boundary)) or len(seen) > 3)
    finally:
        (tmp_path / "end").touch()


def test_a_layer_shows_its_weights_activations_and_gradient(notebook, view):
    notebook.run("""
kernel, bias = editor.model.get_layer('hidden_1').weights
bias.assign([-100.0] * 4 + [5.0] * 12)
editor.log(loss=1)""")
    view.layer("hidden_1").click()
    view.open("Inside")
    panel = view.field("Inside the layer")
    expect(panel).to_contain_text("25% of units dead")
    expect(panel).to_contain_text(re.compile(r"gradient norm \d"))
    expect(view.field("Picture of kernel")).to_have_attribute("width", "16")
    expect(panel.get_by_role("img", name="Histogram of bias: -21.3 ± 45.5")).to_be_visible()
    first = pixels(view.field("Activations of hidden_1"))
    view.field("Sample").fill("7")
    until(lambda: pixels(view.field("Activations of hidden_1")) != first)

    view.field("Show on each layer").select_option("Gradients")
    expect(view.layer("hidden_1")).to_contain_text(re.compile(r"gradient \d.*25% dead"))
    view.field("Show on each layer").select_option("Activations")
    expect(view.layer("pixels").locator("canvas")).to_have_attribute("width", "8")


def test_a_nan_loss_says_why(notebook, view):
    notebook.run("editor.learning_rate = 1e38")
    view.button("Train").click()
    expect(view.root.get_by_role("alert")).to_contain_text("The weights are back as they were")
    view.expect_state("idle")
    assert notebook.value("bool(np.isfinite(editor.predict(data[0])).all())")


@pytest.mark.parametrize("waiting", [False, True], ids=["in an idle kernel", "in wait"])
def test_an_interrupt_stops_what_the_train_button_started(notebook, view, waiting):
    train_on(view)
    # An interrupt does not queue behind the cell, so see that the cell has got there.
    notebook.run_cell(1, "print('begun', flush=True)" + "; editor.wait()" * waiting)
    expect(notebook.page.locator(".jp-OutputArea-output").last).to_have_text("begun")
    expect(view.root.locator("figcaption")).to_contain_text("val_loss")
    if not waiting:
        notebook.wait_for_kernel()
    notebook.command("notebook:interrupt-kernel")
    expect(view.root.get_by_role("alert")).to_contain_text("Training was interrupted")
    view.expect_state("idle")
    assert notebook.value("editor.wait()") is None


def test_results_tell_close_numbers_apart_and_each_axis_has_its_own_values(notebook):
    notebook.run("""
years = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
guessed, true = np.array([[2003.6], [1500.0], [1990.01]]), np.array([1998.2, 2010.0, 1990.04])""")
    view = show(notebook, "years, (guessed, true)")
    view.open("Results")
    samples = view.field("Sample predictions").get_by_role("button")
    expect(samples).to_have_count(3)
    assert sorted(samples.all_text_contents()) == ["1500true 2010", "1990.01true 1990.04", "2003.6true 1998.2"]
    axes = view.field("Predicted against true").locator("text")
    expect(axes).to_have_text(["true, 1990 to 2010", "predicted, 1500 to 2003.6"])


def test_an_autoencoder_shows_its_rows_side_by_side(notebook):
    view = show(notebook, "keras.Sequential([keras.Input((64,)), layers.Rescaling(0.5)]), (data[0], data[0])")
    view.open("Results")
    pictures = view.field("Side by side").get_by_role("button").first.locator("canvas")
    expect(pictures).to_have_count(3)
    ink = (
        "each => each.getContext('2d').getImageData(0, 0, 8, 8).data.reduce((sum, v, at) => sum + (at % 4 > 2) * v, 0)"
    )
    given, target, output = (each.evaluate(ink) for each in pictures.all())
    assert given == target > 1.5 * output > 0


def test_a_language_model_shows_its_text_and_attention_with_markup_as_text(notebook):
    notebook.run("""
ids = keras.Input((4,))
embedded = layers.Embedding(4, 4, embeddings_initializer="identity")(ids)
attention = layers.MultiHeadAttention(2, 2, kernel_initializer="zeros", name="a")
attended = attention(embedded, embedded, use_causal_mask=True)
writer = keras.Model(ids, keras.ops.roll(embedded + attended, 1, -1))
writer.words = layers.StringLookup(vocabulary=["<b>", "bold", "</b>", "&amp;"], num_oov_indices=0)""")
    view = show(notebook, "writer, (np.array([[0, 1, 2, 3]]), np.array([[1, 2, 3, 1]]))")
    view.open("Results")
    expect(view.field("Continuations").locator("p")).to_have_text(re.compile("^<b> bold </b> &amp; <b> bold "))
    expect(view.field("Predicted tokens").locator("[data-wrong=true]")).to_have_text(["<b>"])
    view.layer("a").click()
    view.open("Inside")
    view.button("head 1").click()
    expect(view.field("Map of head 1")).to_be_visible()
    expect(view.field("Tokens of the keys").locator("li")).to_have_text(["<b>", "bold", "</b>", "&amp;"])


def test_a_sigmoid_output_is_painted_by_its_value(notebook):
    notebook.run("chance = keras.Sequential([keras.Input((1,)), layers.Activation('sigmoid', name='out')])")
    view = show(notebook, "chance, (np.array([[-6.9], [6.9]]), np.array([0, 1]))")
    view.layer("out").click()
    view.open("Inside")
    opacity = "canvas => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[3]"
    assert view.field("Activations of out").evaluate(opacity) == 0
    view.field("Sample").fill("1")
    until(lambda: view.field("Activations of out").evaluate(opacity) == 255)


def test_the_sample_box_and_results_follow_a_click_and_new_data(notebook, view):
    notebook.page.set_viewport_size({"width": 2000, "height": 1500})
    try:
        view.layer("hidden_1").click()
        view.open("Inside")
        expect(view.field("Sample")).to_have_value("0")
        sample = view.field("Sample predictions").get_by_role("button").last
        row = re.findall(r"\d+", sample.get_attribute("aria-label"))[0]
        sample.click()
        expect(view.field("Sample")).to_have_value(row)
        notebook.run("editor.validation_data = data[0][:3], data[1][:3]")
        expect(view.field("Results")).to_contain_text("On 3 rows")
        expect(view.field("Sample")).to_have_value("0")
        expect(view.field("Activations of hidden_1")).to_be_visible()
    finally:
        notebook.page.set_viewport_size({"width": 1440, "height": 1500})


def test_copied_goes_when_the_code_changes(notebook, view):
    view.button("Copy as code").click()
    expect(view.root.get_by_role("tabpanel")).to_contain_text("Copied.")
    view.type("Batch size", 64)
    expect(view.field("Script")).to_have_value(re.compile("batch_size = 64"))
    expect(view.root.get_by_role("tabpanel")).not_to_contain_text("Copied.")


def test_a_loss_that_blew_up_and_was_wound_back_leaves_the_chart_readable(notebook):
    view = show(notebook, "keras.Sequential([keras.Input((64,)), layers.Dense(1)]), (data[0], data[0].mean(1))")
    notebook.run("editor.compile(keras.optimizers.SGD(0.01), 'mse'); editor.fit(epochs=2, verbose=0)")
    view.type("Learning rate", 1000)
    view.button("Train").click()
    expect(view.root.get_by_role("alert")).to_contain_text("The weights are back as they were")
    view.type("Learning rate", 0.01)
    view.train(2, total=notebook.value("len(editor.history['loss'])") + 2)
    # On a flattened chart the loss is painted only along the foot, and at the spike.
    raised = """canvas => {
        const [width, height] = [canvas.width / 10, canvas.height / 2];
        const { data } = canvas.getContext("2d").getImageData(1.2 * width, 0, width, height);
        return data.filter((red, at) => at % 4 === 0 && red > 200 && data[at + 2] < 60).length;
    }"""
    until(lambda: view.root.locator(".uplot canvas").evaluate(raised) > 10)
    expect(view.root.locator(".regraft-chart")).to_contain_text(re.compile(r"off the scale: [\d.]+e\+\d\d"))


def test_results_follow_weights_that_a_cell_has_loaded(notebook, view):
    view.train(2, total=2)
    view.open("Results")
    notebook.run_cell(1, "editor.model.set_weights([0 * each for each in editor.model.get_weights()])")
    rows = notebook.value("[int((data[1] == each).sum()) for each in range(10)]")
    counts = [str(count) if guess == 0 else "" for count in rows for guess in range(10)]
    expect(view.field("Confusion matrix").locator("tbody td")).to_have_text(counts)


def test_a_part_is_edited_while_the_whole_trains_and_the_chart_has_each_loss(notebook):
    notebook.run("import models_with_parts")
    view = show(notebook, "models_with_parts.gan(), data[0].astype('float32')")
    expect(view.root.locator(".regraft-frame")).to_have_count(2)
    view.train_without_end()
    legend = view.root.locator(".regraft-chart figcaption span[title]")
    expect(legend).to_have_text(["batch d_loss", "batch g_loss", "d_loss", "g_loss"])
    view.layer("generator/hidden").click()
    view.type("units", 20)
    expect(view.layer("generator/hidden")).to_contain_text("(None, 20)")
    view.expect_more_epochs()
    view.button("Stop").click()
    view.expect_state("idle")
    assert notebook.value("editor.model.generator.get_layer('hidden').units") == 20
