"""Editing with the mouse and the keyboard, checked from the kernel's side."""

import re
from contextlib import contextmanager

from editors import DIGITS_LAYERS, show
from playwright.sync_api import expect

EMPTY_PLACE = {"x": 440, "y": 330}


def setting(notebook, layer, name):
    return notebook.value(f"editor.model.get_layer({layer!r}).get_config()[{name!r}]")


def test_add_a_layer_on_a_wire(notebook, view):
    view.add("between hidden_1 and hidden_2", "Dense", units=24)
    expect(view.layer("dense")).to_contain_text("(None, 24)")
    expect(view.layer("dense").locator("em")).to_have_text("new")
    expect(view.layer("hidden_2").locator("em")).to_have_text("resized")
    expect(view.field("Last edit")).to_contain_text('Starts as the identity: "dense"')
    assert (setting(notebook, "dense", "units"), notebook.value("feeds('hidden_2')")) == (24, ["dense"])

    view.add("after out", "Conv2D")
    expect(view.root.get_by_role("alert")).to_contain_text("(Conv2D) cannot take input of shape (None, 10)")
    view.button("Undo").click()
    view.expect_layers(*DIGITS_LAYERS)
    expect(view.button("Undo")).to_be_disabled()
    view.button("Redo").click()
    expect(view.layer("dense")).to_be_visible()


def test_the_palette_has_every_layer_with_those_that_fit_first(notebook):
    notebook.run("""
class Gain(keras.Layer):
    def __init__(self, factor=2.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor
    def call(self, x):
        return x * self.factor
""")
    view = show(notebook)
    view.button("Add a layer after out").click()
    entries = view.field("Palette").locator("[draggable]")
    expect(view.button("Conv2D")).to_have_attribute("data-fits", "false")
    names = entries.all_inner_texts()
    assert names[:2] == ["Gain", "Dense"] and names.index("Dropout") < names.index("Conv2D")
    assert set(names) >= {"LSTM", "MultiHeadAttention", "RandomFlip", "Conv3DTranspose"}
    view.field("Search the palette").fill("recurrent gated")
    expect(entries).to_have_text(["GRU"])
    view.add(None, "Gain", factor=3)
    expect(view.layer("gain")).to_be_visible()
    assert notebook.value("editor.model.get_layer('gain').factor") == 3


def test_drop_a_layer_on_a_wire(notebook, view):
    view.open("Add")
    view.button("Dropout").drag_to(view.button("Add a layer between hidden_2 and hidden_3"))
    view.expect_layers("pixels", "hidden_1", "hidden_2", "dropout", "hidden_3", "out")
    assert notebook.value("(feeds('dropout'), editor.selected)") == (["hidden_2"], ("dropout",))


def test_change_a_layers_settings(notebook, view):
    view.layer("hidden_1").click()
    panel = view.field("Layer settings")
    expect(panel).to_contain_text("1,040 parameters 4.06 KiB 2.08 k FLOPs kernel (64, 16) bias (16,)")
    expect(view.field("units")).to_have_accessible_description(re.compile("output space"))
    view.type("units", -3)
    expect(view.root.get_by_role("alert")).to_contain_text('Cannot update "hidden_1" (units=-3)')
    expect(view.field("units")).to_have_value("16")
    assert notebook.value("editor.last_report") is None

    view.field("units").fill("400")
    view.field("units").press("Backspace")
    view.field("units").press("Enter")
    expect(view.layer("hidden_1")).to_contain_text("(None, 40)")
    view.field("activation").select_option("tanh")
    panel.get_by_text("More settings").click()
    view.field("kernel_regularizer").select_option("L2")
    view.type("kernel_regularizer l2", 0.25)
    view.field("kernel_initializer").select_option("HeNormal")
    view.field("use_bias").click()
    view.type("name", "first")
    expect(view.layer("first")).to_have_attribute("aria-pressed", "true")
    config = notebook.value("editor.model.get_layer('first').get_config()")
    assert (config["units"], config["activation"], config["use_bias"]) == (40, "tanh", False)
    assert config["kernel_regularizer"]["config"] == {"l2": 0.25}
    assert config["kernel_initializer"]["class_name"] == "HeNormal"
    view.layer("first").click()
    for _ in range(7):
        notebook.page.keyboard.press("Control+z")
    expect(view.button("Undo")).to_be_disabled()
    assert setting(notebook, "hidden_1", "units") == 16


def test_a_tuple_is_one_edit_and_a_layer_can_be_replaced(notebook):
    view = show(notebook, "cnn(), data")
    view.layer("conv").click()
    view.field("kernel_size").fill("2")
    notebook.page.keyboard.press("Tab")
    notebook.page.keyboard.type("5\n")
    expect(view.layer("conv")).to_contain_text("(None, 7, 4, 4)")
    assert notebook.value("editor.script().count('update')") == 1
    view.layer("flatten").click()
    view.button("Replace").click()
    view.add(None, "GlobalAveragePooling2D")
    expect(view.layer("flatten")).to_contain_text("(None, 4)")
    assert notebook.value("type(editor.model.get_layer('flatten')).__name__") == "GlobalAveragePooling2D"


def test_a_rename_leaves_the_focus_in_the_field_that_ended_it(notebook, view):
    view.layer("hidden_1").click()
    view.field("name").fill("first")
    view.field("units").click()
    expect(view.layer("first")).to_be_visible()
    for key in ("End", "Backspace", "2", "Enter"):
        notebook.page.keyboard.press(key)
    expect(view.layer("first")).to_contain_text("(None, 12)")
    view.field("name").fill("second")
    view.button("Delete").click()
    view.expect_layers("pixels", "hidden_2", "hidden_3", "out")


def test_a_wrapped_layer_changes_its_type_and_settings(notebook):
    view = show(notebook, "keras.Sequential([keras.Input((4, 2)), layers.Bidirectional(layers.LSTM(6), name='both')])")
    view.layer("both").click()
    view.field("layer").select_option("GRU")
    expect(view.field("backward_layer")).to_have_value("GRU")
    expect(view.field("layer units")).to_have_value("6")
    view.type("layer units", 5)
    expect(view.layer("both")).to_contain_text("(None, 10)")
    assert notebook.value("type(editor.model.layers[0].backward_layer).__name__") == "GRU"


def test_typing_survives_training_and_other_edits(notebook, view):
    view.field("Epochs").fill("1000000")
    view.button("Train").click()
    view.layer("hidden_1").click()
    expect(view.field("units")).to_have_attribute("type", "number")
    view.field("units").fill("2")
    notebook.run("editor.update('hidden_1', activation='elu')")
    expect(view.field("activation")).to_have_value("elu")
    chart = view.root.locator(".regraft-chart")
    expect(chart).not_to_have_attribute("data-epochs", chart.get_attribute("data-epochs"))
    notebook.page.keyboard.type("0\n")
    expect(view.layer("hidden_1")).to_contain_text("(None, 20)")
    expect(view.field("units")).to_be_focused()
    assert notebook.value("editor.script().count('units=')") == 1


def test_several_layers_are_frozen_reset_and_duplicated(notebook, view):
    notebook.run("before = values(editor.model)")
    view.layer("hidden_1").click()
    view.layer("hidden_3").click(modifiers=["Shift"])
    view.button("Freeze").click()
    expect(view.layer("hidden_3")).to_contain_text("frozen")
    assert notebook.value("[layer.trainable for layer in editor.model.layers]") == [False, True, False, True]
    view.button("Unfreeze").click()
    view.button("Reset").click()
    expect(view.layer("hidden_1").locator("em")).to_have_text(["new"])
    unchanged = "[bool(np.array_equal(a, b)) for a, b in zip(before[::2], values(editor.model)[::2])]"
    assert notebook.value(unchanged) == [False, True, False, True]

    first, last = view.layer("hidden_2").bounding_box(), view.layer("hidden_3").bounding_box()
    mouse, keyboard = notebook.page.mouse, notebook.page.keyboard
    keyboard.down("Shift")
    mouse.move(first["x"] - 20, first["y"] + 5)
    mouse.down()
    mouse.move(last["x"] + 20, last["y"] + 20)
    mouse.up()
    keyboard.up("Shift")
    notebook.until("editor.selected == ('hidden_2', 'hidden_3')")
    view.button("Duplicate").click()
    view.expect_layers(*DIGITS_LAYERS[:4], "hidden_2_copy", "hidden_3_copy", "out")
    assert notebook.value("feeds('hidden_2_copy') + feeds('out')") == ["hidden_3", "hidden_3_copy"]


def test_a_preview_marks_the_graph_and_changes_nothing_until_it_is_applied(notebook, view):
    view.layer("hidden_2").click()
    view.button("Delete").hover()
    fates = ["kept", "dropped", "refitted", "kept"]
    expect(view.root.locator("[data-layer] em")).to_have_text(fates)
    report = notebook.value("(lambda r: (r.before['loss'], r.after['loss']))(editor.preview.remove('hidden_2'))")
    expect(view.field("Preview")).to_contain_text("loss {:.3f} → {:.3f}".format(*report))
    view.field("Ask first").check()
    expect(view.root.locator("[data-layer] em")).to_have_count(0)

    for answer in ("Cancel", "Apply"):
        view.button("Delete").click()
        expect(view.root.locator("[data-layer] em")).to_have_text(fates)
        assert notebook.value("editor.layers") == DIGITS_LAYERS
        view.button(answer).click()
    expect(view.root.locator("[data-layer] em")).to_have_text(["kept", "refitted", "kept"])
    assert "hidden_2" not in notebook.value("editor.layers")


def test_a_network_with_a_skip_connection_is_built_from_nothing_and_its_code_repeats_it(notebook):
    view = show(notebook, "data=moons, seed=0")
    view.add("after input", "Dense", units=16)
    view.add("after dense", "Dense", units=16, activation="tanh")
    expect(view.layer("dense_1")).to_be_visible()
    view.button("Add that layer").click()
    view.wire("dense", "dense_2")
    view.button("Add them (skip connection)").click()
    view.expect_layers("input", "dense", "dense_1", "add", "dense_2")
    view.type("Learning rate", 0.03)
    view.train(25, total=25)
    assert notebook.value("feeds('add')") == ["dense_1", "dense"]
    assert notebook.value("editor.history['accuracy'][-1]") > 0.95

    view.button("Copy as code").click()
    expect(view.field("Code").get_by_role("status").first).to_contain_text("Copied")
    script = notebook.page.evaluate("navigator.clipboard.readText()")
    notebook.run(f"again = regraft.Editor(data=moons, seed=0); exec({script!r}, {{'editor': again}})")
    assert notebook.value("again.config == editor.config and same(values(again.model), values(editor.model))")


def test_a_half_wired_graph_is_a_draft_until_it_is_whole(notebook, view):
    notebook.run("editor.update('hidden_1', units=8); model = editor.model")
    view.add("between hidden_3 and out", "Add")
    trouble = view.root.locator(".regraft-problem")
    expect(trouble).to_have_text("Needs a second input")
    view.wire("hidden_1", "add")
    expect(trouble).to_contain_text("cannot take input of shape (None, 16) and (None, 8)")
    view.train(1, total=1)
    assert notebook.value("editor.model is model")

    view.button("Undo").click()
    expect(trouble).to_have_text("Needs a second input")
    view.button("Redo").click()
    view.layer("hidden_1").click()
    view.type("units", 16)
    expect(view.field("Draft")).to_have_count(0)
    assert notebook.value("feeds('add')") == ["hidden_3", "hidden_1"]
    view.button("Undo").click()
    view.expect_layers(*DIGITS_LAYERS)
    assert setting(notebook, "hidden_1", "units") == 8


def test_a_cut_wire_moves_nothing_and_can_be_discarded(notebook, view):
    places = [view.layer(name).bounding_box() for name in DIGITS_LAYERS]
    view.button("Disconnect hidden_2 from hidden_3").click()
    expect(view.root.locator(".regraft-problem > span")).to_have_text(["Nothing uses it", "Has no input"])
    assert [view.layer(name).bounding_box() for name in DIGITS_LAYERS] == places
    view.button("Discard draft").click()
    expect(view.root.locator(".regraft-problem")).to_have_count(0)
    assert notebook.value("editor.last_report") is None


def test_a_new_head_and_a_new_input_are_wired_by_drag(notebook, view):
    view.wire("hidden_2", EMPTY_PLACE)
    view.add(None, "Dense", units=3)
    view.button("Make it an output").click()
    expect(view.root.locator("[data-output]")).to_have_count(2)
    assert notebook.value("editor.model.output_shape") == [(None, 10), (None, 3)]
    view.button("Undo").click()
    expect(view.root.locator("[data-output]")).to_have_count(1)

    view.open("Add")
    # The list is sorted again when the kernel says what fits, which must not happen under the mouse.
    expect(view.root.get_by_text("not for this spot").first).to_be_attached()
    view.button("InputLayer").drag_to(view.root.locator(".regraft-pane"), target_position=EMPTY_PLACE)
    view.type("shape", 5)
    expect(view.layer("input")).to_contain_text("(None, 5)")
    view.wire("input", "out")
    view.button("Concatenate them").click()
    expect(view.layer("concatenate")).to_contain_text("(None, 21)")
    assert notebook.value("editor.model.input_shape") == [(None, 64), (None, 5)]


def test_the_keyboard_alone_selects_adds_wires_and_removes(notebook, view):
    keyboard = notebook.page.keyboard

    def press(*keys):
        for key in keys:
            keyboard.press(key)

    def tab_to(target):
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return
            press("Tab")
        raise AssertionError("Tab does not get there")

    sources = notebook.sources()
    view.button("Train").focus()
    tab_to(view.layer("pixels"))
    press("ArrowDown", "Enter", "ArrowDown", "Shift+Space")
    notebook.until("editor.selected == ('hidden_1', 'hidden_2')")
    press("Enter", "Delete")
    view.expect_layers("pixels", "hidden_1", "hidden_3", "out")
    press("/")
    keyboard.type("hidden_3\n+")
    keyboard.type("layernorm\n")
    expect(view.field("New layer").locator(".regraft-setting :focus")).to_have_count(1)
    press("Enter")
    expect(view.layer("layer_normalization")).to_be_focused()
    tab_to(view.field("Connect from"))
    keyboard.type("hidden_1\n")
    expect(view.button("Add them (skip connection)")).to_be_focused()
    press("Enter")
    expect(view.layer("add")).to_be_visible()
    assert notebook.value("feeds('add') + feeds('out')") == ["hidden_3", "hidden_1", "layer_normalization"]
    assert notebook.sources() == sources


def test_a_click_in_the_history_goes_to_that_edit(notebook, view):
    notebook.run("editor.remove('hidden_1'); editor.remove('hidden_2'); editor.rename('out', 'digit')")
    view.open("History")
    view.button('Remove "hidden_1"').click()
    view.expect_layers("pixels", "hidden_2", "hidden_3", "out")
    assert notebook.value("editor.layers") == ["pixels", "hidden_2", "hidden_3", "out"]
    view.field("Edits").get_by_role("button").first.click()
    view.expect_layers("pixels", "hidden_3", "digit")
    view.button("The model as it was opened").click()
    view.expect_layers(*DIGITS_LAYERS)


def test_a_late_answer_to_an_earlier_click_does_not_change_what_delete_removes(notebook, view, tmp_path):
    notebook.run_cell(1, "editor")
    other = notebook.view(1)
    notebook.run(f"""
handle = editor.widget._handle_custom_msg
def when_let_through(request, buffers):
    while request["type"] == "select" and not pathlib.Path({str(tmp_path)!r}, *request["names"]).exists():
        time.sleep(0.01)
    handle(request, buffers)
editor.widget._handle_custom_msg = when_let_through
""")
    try:
        view.layer("hidden_1").click()
        view.layer("hidden_3").click()
        (tmp_path / "hidden_1").touch()
        expect(other.layer("hidden_1")).to_have_attribute("aria-pressed", "true")
        notebook.page.keyboard.press("Delete")
    finally:
        for name in DIGITS_LAYERS:
            (tmp_path / name).touch()
    assert notebook.value("editor.layers") == ["pixels", "hidden_1", "hidden_2", "out"]
    notebook.run("editor.selected = 'hidden_2'")
    expect(view.layer("hidden_2")).to_have_attribute("aria-pressed", "true")


def test_names_stay_text(notebook):
    name = "<img src=x onerror=oops()>"
    view = show(notebook, f"keras.Sequential([keras.Input((64,)), layers.Dense(10, name={name!r})], name={name!r})")
    view.field("Find a layer").fill("<img")
    expect(view.root.get_by_role("option", name=name)).to_be_visible()
    notebook.page.keyboard.press("Enter")
    expect(view.field("name")).to_have_value(name)
    view.type("units", 4)
    expect(view.field("Last edit")).to_contain_text(name)
    for tab in ("Inside", "History"):
        view.open(tab)
        expect(view.root.get_by_role("tabpanel")).to_contain_text(name)
        expect(notebook.page.locator(".jp-OutputArea img")).to_have_count(0)


def edits(notebook):
    return notebook.value("editor.widget._edits['done']")


def press(notebook, *keys):
    for key in keys:
        notebook.page.keyboard.press(key)


def test_redo_brings_back_the_cut_that_was_undone_last(notebook, view):
    notebook.run("editor.remove('hidden_2'); editor.undo()")
    view.button("Disconnect hidden_1 from hidden_2").click()
    expect(view.field("Draft")).to_be_visible()
    view.button("Undo").click()
    expect(view.field("Draft")).to_have_count(0)
    view.button("Redo").click()
    assert notebook.value("editor.layers") == DIGITS_LAYERS
    expect(view.root.locator(".regraft-problem > span")).to_have_text(["Nothing uses it", "Has no input"])


def test_keys_act_on_what_has_the_focus(notebook, view):
    view.layer("hidden_1").click()
    for control in (view.field("Ask first"), view.button("Train"), view.field("activation")):
        control.focus()
        press(notebook, "Delete", "Backspace", "Control+d")
    assert edits(notebook) == []

    view.layer("hidden_1").click()
    press(notebook, "ArrowDown", "Delete")
    view.expect_layers("pixels", "hidden_1", "hidden_3", "out")
    view.layer("hidden_3").click()
    press(notebook, "Control+d")
    expect(view.layer("hidden_3_copy")).to_be_focused()
    # A click that takes a layer out of the selection does not make it the one to go.
    for _ in range(2):
        view.layer("hidden_1").click(modifiers=["Shift"])
    press(notebook, "Delete")
    assert notebook.value("editor.layers") == ["pixels", "hidden_1", "hidden_3", "out"]


def test_one_choice_in_a_menu_is_one_edit_and_ctrl_z_takes_it_back(notebook, view):
    notebook.run("editor.fit(verbose=0); before = state(editor)")
    view.layer("hidden_1").click()
    for menu in ("Optimizer", "Loss", "activation"):
        view.field(menu).focus()
        press(notebook, "ArrowDown", "ArrowDown", "ArrowUp", "ArrowUp", "Tab")
    view.field("activation").focus()
    press(notebook, "End", "Escape")
    expect(view.field("activation")).to_have_value("relu")
    assert notebook.value("state(editor) == before") and edits(notebook) == []

    press(notebook, "ArrowDown", "ArrowDown", "Enter")
    assert edits(notebook) == ["update \"hidden_1\" (activation='tanh')"]
    press(notebook, "Control+z")
    expect(view.field("activation")).to_have_value("relu")
    view.type("units", 4)
    press(notebook, "Control+z", "Tab")
    assert setting(notebook, "hidden_1", "units") == 16
    assert edits(notebook) == []


def test_the_form_for_a_replacement_starts_from_the_old_layer(notebook, view):
    view.layer("out").click()
    view.button("Replace").click()
    view.field("Search the palette").fill("Dense")
    view.button("Dense").click()
    expect(view.field("units")).to_have_value("10")
    expect(view.field("activation")).to_have_value("softmax")
    view.type("units", 12)
    expect(view.layer("out")).to_contain_text("(None, 12)")
    assert setting(notebook, "out", "activation") == "softmax"


def double_click(notebook, target):
    """The kernel has answered the first click before the second comes."""
    target.hover()
    for count in (1, 2):
        notebook.page.mouse.down(click_count=count)
        notebook.page.mouse.up(click_count=count)
        notebook.run("")


def test_a_double_click_or_a_held_key_acts_once_except_on_duplicate_and_undo(notebook, view):
    view.open("Timeline")
    double_click(notebook, view.button("Take checkpoint"))
    assert notebook.value("editor.checkpoints") == ["checkpoint_1"]
    double_click(notebook, view.root.get_by_title('Rewind to "checkpoint_1"'))
    view.layer("hidden_2").click()
    double_click(notebook, view.button("Freeze"))
    double_click(notebook, view.button("Duplicate"))
    view.button("Reset").focus()
    for _ in range(3):
        notebook.page.keyboard.down("Enter")
        notebook.run("")
    notebook.page.keyboard.up("Enter")
    assert [action.split()[0] for action in edits(notebook)] == ["rewind", "freeze", "insert", "insert", "reset"]
    double_click(notebook, view.button("Undo"))
    assert len(edits(notebook)) == 3


def test_ask_first_holds_the_gesture_that_completes_a_draft(notebook, view):
    view.field("Ask first").check()
    view.add("between hidden_3 and out", "Add")
    expect(view.root.locator(".regraft-problem")).to_have_text("Needs a second input")
    for answer in ("Cancel", "Apply"):
        view.wire("hidden_1", "add")
        expect(view.field("Preview")).to_contain_text(re.compile(r"loss \d.* → \d"))
        assert notebook.value("editor.layers") == DIGITS_LAYERS
        view.button(answer).click()
    expect(view.field("Draft")).to_have_count(0)
    assert notebook.value("feeds('add')") == ["hidden_3", "hidden_1"]


def test_a_typed_change_is_made_wherever_the_click_lands(notebook, view):
    pane = view.root.locator(".regraft-pane")
    clicks = [
        lambda: pane.click(position=EMPTY_PLACE),
        lambda: view.layer("out").click(),
        lambda: view.wire("hidden_2", EMPTY_PLACE),
        lambda: view.open("History"),
    ]
    for units, click in enumerate(clicks, 17):
        view.layer("hidden_1").click()
        view.field("units").fill(str(units))
        click()
        expect(view.layer("hidden_1")).to_contain_text(f"(None, {units})")


def test_with_ask_first_typed_changes_wait_for_their_answers(notebook, view):
    view.field("Ask first").check()
    view.layer("hidden_1").click()
    view.type("units", 2)
    expect(view.button("Apply")).to_be_focused()
    expect(view.field("units")).to_have_value("2")
    view.field("units").fill("8")
    press(notebook, "Tab")
    expect(view.field("Preview")).to_contain_text("units=8")
    expect(view.field("activation")).to_be_focused()
    view.layer("hidden_2").click()
    view.field("units").fill("12")
    view.root.locator(".regraft-pane").click(position={"x": 20, "y": 20})
    notebook.run("editor.freeze('out')")
    for change in ('"hidden_1" (units=8)', '"hidden_2" (units=12)'):
        expect(view.field("Preview")).to_contain_text(change)
        view.button("Apply").click()
    assert edits(notebook) == ['freeze "out"', 'update "hidden_1" (units=8)', 'update "hidden_2" (units=12)']


def test_changes_that_are_quicker_than_the_kernel_all_count(notebook, view, tmp_path):
    notebook.run("editor.update('hidden_1', kernel_regularizer=keras.regularizers.L1L2(0.5, 0.5))")
    view.layer("hidden_1").click()
    view.root.get_by_text("More settings").click()
    expect(view.field("kernel_regularizer l2")).to_be_visible()
    notebook.run_cell(1, f"print('begun')\nwhile not pathlib.Path({str(tmp_path)!r}, 'end').exists(): time.sleep(0.02)")
    try:
        expect(notebook.page.locator(".jp-OutputArea-output").last).to_have_text("begun")
        view.type("kernel_regularizer l1", 0.25)
        view.type("kernel_regularizer l2", 0.125)
        for units in (20, 16):
            view.type("units", units)
    finally:
        (tmp_path / "end").touch()
    assert setting(notebook, "hidden_1", "kernel_regularizer")["config"] == {"l1": 0.25, "l2": 0.125}
    assert setting(notebook, "hidden_1", "units") == 16


def test_a_block_unfolds_and_is_edited_by_mouse(notebook):
    notebook.run("import blocks")
    view = show(notebook, "blocks.around(blocks.TransformerBlock(8, 2, 16))[0]")
    view.expect_layers("input", "block", "head")
    notebook.run("editor.selected = 'block/norm_2'")
    expect(view.root.locator("[data-step]")).to_have_text(["x", "Add", "Add"])
    expect(view.layer("block/norm_2")).to_be_in_viewport()
    view.button("Fit to view").click()
    view.expect_layers("input", "block", "att", "dropout", "norm_1", "ffn", "norm_2", "head")
    expect(view.root.locator(".regraft-wire-buttons")).to_have_count(3)  # None is inside the block.

    view.layer("block/att").click()
    expect(view.field("Settings of the sublayer")).to_contain_text("num_heads2")
    view.button("Freeze").click()
    expect(view.layer("block/att")).to_contain_text("frozen")
    view.button("Settings of block").click()
    view.type("ff_dim", 20)
    notebook.until("editor.model.get_layer('block').ffn.layers[0].units == 20")
    assert notebook.value("[each.trainable for each in editor.model.get_layer('block').att.weights]") == [False] * 8

    view.button("Fold block").click()
    expect(view.layer("block")).to_contain_text("partly frozen")
    view.button("Duplicate").click()
    view.expect_layers("input", "block", "block_copy", "head")
    view.delete("block")
    view.expect_layers("input", "block_copy", "head")


HOLD = """() => {
    const [send, held] = [WebSocket.prototype.send, []];
    WebSocket.prototype.send = function (data) { held.push([this, data]) };
    window.letGo = () => {
        WebSocket.prototype.send = send;
        for (const [socket, data] of held) socket.send(data);
    };
}"""


@contextmanager
def before_any_answer(notebook):
    """What the page sends meanwhile reaches the kernel when this ends."""
    notebook.page.evaluate(HOLD)
    try:
        yield
    finally:
        notebook.page.evaluate("letGo()")


def test_every_press_before_an_answer_is_made_in_order(notebook, view):
    view.layer("hidden_1").click()
    view.root.get_by_text("More settings").click()
    with before_any_answer(notebook):
        view.field("kernel_regularizer").select_option("L2")
        view.field("name").fill("first")
        view.button("Duplicate").dblclick()
        for name in ("Freeze", "Unfreeze", "Undo", "Redo"):
            view.button(name).click(timeout=5000)
        view.field("Repair").uncheck()
        view.field("Repair").check()
        view.field("units").fill("2")
    verbs = ["update", "rename", "insert", "insert", "freeze", "unfreeze"]
    assert [action.split()[0] for action in edits(notebook)] == verbs
    press(notebook, "0", "Enter")  # The copies have not taken the selection from under the typing.
    dense = "[(each.units, bool(each.kernel_regularizer), each.trainable) for each in editor.model.layers[:4]]"
    assert notebook.value(dense) == [(20, True, True), (16, True, True), (16, True, True), (16, False, True)]
    assert notebook.value("editor.repair")


def test_a_gesture_that_an_earlier_one_has_outdated_is_refused_in_sight(notebook, view):
    with before_any_answer(notebook):
        view.delete("hidden_2")
        press(notebook, "Control+d")
        view.add("between pixels and hidden_1", "Dropout")
        view.button("Add a layer after out").click()
        view.field("Search the palette").fill("soft")
    expect(view.root.get_by_role("alert")).to_contain_text('Cannot duplicate "hidden_2"')
    assert notebook.value("editor.layers") == ["pixels", "dropout", "hidden_1", "hidden_3", "out"]
    expect(view.field("Search the palette")).to_have_value("soft")


def test_the_buttons_of_training_can_follow_each_other_before_an_answer(notebook, view):
    view.field("Epochs").fill("1000000")
    with before_any_answer(notebook):
        for name in ("Train", "Pause", "Train", "Stop", "Train", "Pause"):
            view.button(name).click(timeout=5000)
    notebook.run("")
    view.expect_state("paused")
    expect(view.root.locator(".regraft-status")).to_contain_text("Paused in epoch")


def test_the_focus_stays_in_the_graph_after_delete_and_a_rename(notebook, view):
    view.delete("hidden_2")
    expect(view.layer("hidden_3")).to_be_focused()
    press(notebook, "F2")
    notebook.page.keyboard.type("last\n")
    expect(view.layer("last")).to_be_focused()
    press(notebook, "ArrowUp", "F2", "x", "Escape")
    expect(view.layer("hidden_1")).to_be_focused()
    view.button("Delete").press("Enter")
    expect(view.root.locator(".regraft-pane")).to_be_focused()
    press(notebook, "ArrowDown")
    expect(view.layer("last")).to_be_focused()
    assert [action.split()[0] for action in edits(notebook)] == ["remove", "rename", "remove"]


def test_escape_cancels_every_kind_of_drag(notebook, view):
    mouse, keyboard = notebook.page.mouse, notebook.page.keyboard
    pane, content = view.root.locator(".regraft-pane"), view.root.locator(".regraft-content")

    def cancelled_drag(start, to, **position):
        start.hover(**position)
        before, box = content.get_attribute("style"), to.bounding_box()
        mouse.down()
        mouse.move(box["x"] + 20, box["y"] + 8, steps=3)
        press(notebook, "Escape")
        mouse.move(box["x"] + 30, box["y"] + 12)
        mouse.up()
        assert content.get_attribute("style") == before
        assert notebook.value("editor.selected") == ("hidden_1",)
        expect(view.root.locator(".regraft-card, .regraft-drag")).to_have_count(0)

    view.layer("hidden_1").click()
    cancelled_drag(view.root.locator('[data-port="hidden_1"]'), view.layer("out"))
    cancelled_drag(pane, view.layer("out"), position={"x": 9, "y": 9})
    keyboard.down("Shift")
    cancelled_drag(pane, view.layer("out"), position={"x": 9, "y": 9})
    keyboard.up("Shift")
    cancelled_drag(view.field("units to keep"), view.field("units to keep"))
    expect(view.field("units to keep")).to_have_value("16")
    view.open("Add")
    expect(view.root.get_by_text("not for this spot").first).to_be_attached()
    cancelled_drag(view.button("Dropout"), view.layer("out"))
    view.button("Zoom in").click(click_count=2)
    cancelled_drag(view.field("Minimap"), view.field("Minimap"), position={"x": 9, "y": 150})
    assert edits(notebook) == []
