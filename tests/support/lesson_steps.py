"""What the lessons claim and what the reader does in the graph, by notebook and cell id, and their solutions."""

# The words of a claim, and what must be true in the kernel right after that cell.
CLAIMS = {
    "1_depth_and_width": {
        "small": {"fewer than three points in four right": "max(small['accuracy'], small['val_accuracy']) < 0.75"},
        "wide": {
            "about nine points in ten are right, or more": "wide['val_accuracy'] > 0.87",
            "The wide network has 1,281 parameters": "editor.model.count_params() == 1281",
        },
        "deep": {
            "almost the same number, 1,297": "editor.model.count_params() == 1297",
            "gets nearly every point right": "deep['val_accuracy'] > 0.96",
            "less than half of the wide one's": "deep['val_loss'] < wide['val_loss'] / 2",
        },
        "overfit": {
            "every fifth label is flipped": "(label != np.arange(60) % 2).sum() == 12",
            "over 8,000 parameters": "8000 < noisy.model.count_params() < 9000",
            "The validation loss falls at first": "min(losses) < 0.7 * losses[0]",
            "climbs to more than twice its lowest value": "losses[-1] > 2 * min(losses)",
            "nearly all the training labels by heart": "overfitted['accuracy'] > 0.9",
            "does clearly worse on new points": "overfitted['val_accuracy'] < overfitted['accuracy'] - 0.1",
        },
        "cure": {
            "worse on the training labels: about four in five": "0.7 < cured['accuracy'] < 0.89",
            "right more than nine times in ten": "cured['val_accuracy'] > 0.9 > overfitted['val_accuracy']",
        },
    },
    "2_surgery": {
        "remove": {
            "little better than guessing": "plain < 0.35",
            "loses three points at most": "trained > 0.93 and repaired > trained - 0.03",
            "The repair is a *refit*": "'hidden_3/kernel' in report.refitted",
        },
        "narrow": {
            "the plain edit loses almost everything": "plain < 0.35",
            "refits `hidden_2` to them": "'hidden_2/kernel' in report.refitted",
            "more than nine answers in ten are still right": "repaired > 0.9",
        },
        "widen": {
            "even adding units wrecks the network": "plain < 0.35",
            "the same to within rounding": "change < 1e-5",
            "zeros going out": "rows_at_first.shape == (32, 32) and not rows_at_first.any()",
            "Training moves those zeros": "abs(rows_later).max() > 0.001",
        },
        "race": {
            "leaves a fifth of the parameters": "0.18 < editor.model.count_params() / model.count_params() < 0.22",
            "starts far ahead, and after one epoch it still leads both others": (
                "all(curves['with repair'][epoch] > curves[other][epoch] + lead"
                " for other in ('without repair', 'from scratch') for epoch, lead in [(0, 0.5), (1, 0.05)])"
            ),
            "it ends within a few points": "abs(curves['from scratch'][-1] - curves['with repair'][-1]) < 0.04",
        },
    },
    "3_inside_a_cnn": {
        "filters": {
            "9 maps of 5 by 5": "editor.model.get_layer('pool').output.shape == (None, 5, 5, 9)",
            "16 maps of 3 by 3": "editor.model.get_layer('conv_2').output.shape == (None, 3, 3, 16)",
            "`conv_1` has 234 parameters": "editor.model.get_layer('conv_1').count_params() == 234",
            "The filters start as noise": "abs(smoothness(at_first)) < 0.2",
            "They end as smooth patches": "smoothness(learned) > 0.4",
            "with blue beside orange": "sum(min(each.max(), -each.min()) > np.ptp(each) / 5 for each in learned) > 4",
            "more than nine times in ten": "trained > 0.9",
        },
        "maps": {
            "light up different parts of the zero": "len({each.argmax() for each in maps['a zero']}) > 4",
            "Some answer more strongly to the upright stroke, and others to the level one": (
                "all((maps[one].max((1, 2)) > 1.1 * maps[other].max((1, 2))).any()"
                " for one, other in [('upright stroke', 'level stroke'), ('level stroke', 'upright stroke')])"
            ),
            "every map moves three pixels with it": (
                "np.allclose(maps['moved right'][..., 3:], maps['upright stroke'][..., :-3], atol=1e-5)"
            ),
        },
        "fewer": {
            "Six filters do almost as well as nine": "with_six > trained - 0.04",
            "One alone does clearly worse": "with_one < with_six - 0.05",
        },
        "random": {
            "The reset ruins the network": "after_reset < 0.5",
            "with the filters still noise": "np.array_equal(filters(), noise) and abs(smoothness(noise)) < 0.2",
            "win most of the accuracy back": "retrained > 0.85",
        },
    },
    "4_skip_connections": {
        "plain": {
            "After ten epochs it is still guessing": "stuck < 0.2",
            "shrinks about fourfold in each layer": "3 < (plain['b3'] / plain['a1']) ** (1 / 5) < 5.5",
            "hundreds of times less than `digit`, or worse": "plain['digit'] > 300 * plain['stem'] > 0",
        },
        "one": {
            "every layer before that block gets more than ten times as much": (
                "all(one[name] > 10 * plain[name] for name in ['stem', 'a1', 'a2', 'a3'])"
            ),
            "Within each block it fades as before": "one['a3'] > 5 * one['a1'] and one['b3'] > 5 * one['b1']",
        },
        "both": {
            "about as much gradient as `digit`": "1 / 3 < both['stem'] / both['digit'] < 3",
            "about nine digits in ten right, or more": "fixed > 0.88",
            "the same parameters": "editor.model.count_params() == model.count_params()",
        },
        "cut": {
            "moved far more than any layer in a block": (
                "min(moved['stem'], moved['digit']) > 5 * max(moved[name] for name in BLOCKS)"
            ),
            "survives the loss of a whole block": "without > fixed - 0.07 and 'b2' not in editor.layers",
        },
    },
    "5_transfer_learning": {
        "data": {
            "only 20 labelled pictures, and 377": "(len(data[1]), len(validation[1])) == (20, 377)",
            "The old network has seen none of these": "min(*few, *rest) == 1400 and not {*few} & {*rest}",
        },
        "head": {
            "about four right answers in five, or more": "transferred['val_accuracy'][-1] > 0.77",
            "Only the head's 66 parameters": "[w.shape for w in editor.model.trainable_weights] == [(32, 2), (2,)]",
        },
        "control": {
            "learns its twenty pictures by heart": "scratch['accuracy'][-1] > 0.94",
            "does clearly worse on new ones": "scratch['val_accuracy'][-1] < transferred['val_accuracy'][-1] - 0.06",
            "14,000 parameters": "round(control.model.count_params(), -3) == 14_000",
        },
        "graft": {
            "little better than guessing": "on_pixels < 0.65",
            "gains more than fifteen points": "grafted > on_pixels + 0.15",
            "Its layers came with their weights": (
                "all(map(np.array_equal, host.model.get_layer('reader').get_weights(), reader.get_weights()))"
            ),
        },
        "unfreeze": {
            "move too, by a few percent at most": (
                "all(0 < comparison.moved[f'reader/{name}'] < 0.05 for name in ['conv_1', 'conv_2', 'features'])"
            ),
            "stays within a few points": "abs(tuned - grafted) < 0.05",
        },
    },
    "6_two_headed_agent": {
        "learn": {
            "The arrows lead to the goal from every square": "solved() == 1",
            "higher near the goal than far from it": (
                "-np.diff(editor.model(SEEN)['value'].numpy()[[SQUARES.index((1, 4)), SQUARES.index((2, 0))], 0]) > 0.2"
            ),
            "Only one move in the whole maze is ever rewarded": "(LEADS_TO[STARTS] == GOAL).sum() == 1",
        },
        "stale": {
            "The loss falls to almost nothing": "editor.history['loss'][-1] < 0.001",
            "lost on most squares": "solved() < 0.5",
            "It has learned the rewarded move": "GOAL in LEADS_TO[STARTS, best_moves()[STARTS]]",
        },
        "grow": {
            "the same Q values, to within rounding": "change < 1e-5 and editor.model.get_layer('trunk').units == 64",
            "`sync` refuses the old target": "'As expected' in PRINTED and '\"trunk\"' in PRINTED",
            "still solves the whole maze": "solved() == 1 and len(editor.history['loss']) == 25",
        },
        "cut": {"No move changes": "(best_moves() == with_both).all() and 'value' not in editor.layers"},
    },
    "7_where_weights_live": {
        "data": {
            "a little over 3 MiB": "3 < opened['live'] < 3.2",
            "The cache already holds one copy": "abs(opened['cached'] - opened['live']) < 0.01",
        },
        "train": {
            "take the same room as before": "after['live'] == before['live']",
            "twice the size of the model": "before['optimizer'] < 0.01 > abs(after['optimizer'] - 2 * after['live'])",
        },
        "remove": {
            "1 MiB leaves *live*, its 2 MiB of moments leave *optimizer*, and *cached* grows by those 3 MiB": (
                "{part: round(removed[part] - before[part], 1) for part in before}"
                " == {'live': -1, 'optimizer': -2, 'cached': 3}"
            ),
            "the very same variables": "kept",
            "Undo just points to the old ones again": "returned and undone == before",
        },
        "checkpoint": {
            "costs three times the model": "abs(all_trained - 3 * opened['live']) < 0.05",
            "less than a tenth of a MiB": "0 < head_trained < 0.1",
        },
        "budget": {
            "The cache stays within its budget": "1 < full['cached'] <= 1.5",
            "`big_2` comes back as it was": "'big_2/kernel' in first_undo.kept",
            "and so does `big_1`": (
                "'big_1/kernel' in second_undo.kept"
                " and np.array_equal(tight.model.get_layer('big_1').get_weights()[0], original)"
            ),
            "still brings it all back": (
                "tight.rewind('start') and np.array_equal(tight.model.get_layer('big_1').get_weights()[0], original)"
            ),
        },
        "trip": {
            "copies every weight that stays": (
                "np.allclose([copied for _, copied in trips], np.subtract(sizes, [1, 4, 16]), atol=0.01)"
            ),
            "copies none, at any size": "[copied for _, copied in edits] == [0, 0, 0]",
        },
    },
    "8_inside_a_transformer": {
        "write": {
            "At first it writes nonsense": "untrained['letters'] < 0.2 and 'fox' not in untrained['written']",
            "most letters are right, but most animals are wrong": "early['letters'] > 0.5 > early['animals']",
            "it writes real words": (
                "{*trained['written'].replace('.', '').split()[:-1]} <= {*text.replace('.', '').split()}"
                " and len(trained['written'].split()) > 4"
            ),
            "names the right animal at least nine times in ten": "trained['animals'] >= 0.9",
        },
        "look": {
            "Every map is empty above its diagonal": "all(np.triu(each, 1).max() < 1e-6 for each in maps.values())",
            "some head looks mostly at the last few letters": (
                "maps['block_1'][:, :, -1, -4:].sum(axis=-1).mean(axis=0).max() > 0.5"
            ),
            "some head gives more than half of its attention to the animal": (
                "on_animal['block_2'].max() > 0.5 and {text_val[end - 9 : end - 6] for end in ENDS} == {*ANIMALS}"
            ),
        },
        "heads": {
            "loses only a few points of the letters": "five_heads['letters'] > trained['letters'] - 0.05",
            "loses more than ten points, and most animals are wrong": (
                "two_heads['letters'] < trained['letters'] - 0.1 and two_heads['animals'] < 0.5"
            ),
        },
        "blocks": {
            "about four letters in five are still right, but most animals are wrong": (
                "0.75 < one_block['letters'] < 0.87 and one_block['animals'] < 0.5"
            ),
            "fewer than half of the letters right": "no_block['letters'] < 0.5",
            "goes round in a circle": "no_block['written'][-6:] in no_block['written'][:-1]",
        },
    },
    "9_half_the_size": {
        "data": {"labels for only 100": "len(labelled[1]) == 100", "397 *validation*": "len(y_val) == 397"},
        "profile": {
            "more than half of the parameters, and under a twentieth of the FLOPs": (
                "profile.rows['hidden_2']['params'] > model.count_params() / 2"
                " and profile.rows['hidden_2']['flops'] < sum(row['flops'] for row in profile.rows.values()) / 20"
            ),
            "about nine tenths of the FLOPs, with under a third of the parameters": (
                "round(profile.rows['conv_2']['flops'] / sum(row['flops'] for row in profile.rows.values()), 1) == 0.9"
                " and profile.rows['conv_2']['params'] < model.count_params() / 3"
            ),
        },
        "half": {
            "Half of the FLOPs are gone": "0.4 < report.flops_after / report.flops_before <= 0.5",
            "it has lost two points at most": "full > 0.92 and half >= full - 0.02",
            "little better than guessing": "plain < 0.35",
        },
        "teacher": {
            "The deep cut costs a few points or more": "trained.metrics['accuracy'][0] < full - 0.02",
            "the teacher wins some of them back": "accuracy(editor) > trained.metrics['accuracy'][0] + 0.01",
            "nearly all of its 100 pictures by heart": "alone.history['accuracy'][-1] > 0.95",
            "a clearly higher validation loss than the taught one": (
                "alone.history['val_loss'][-1] > 1.1 * editor.history['val_loss'][-1]"
            ),
        },
        "scratch": {
            "more than five points behind the shrunk one": "accuracy(control) < accuracy(editor) - 0.05",
            "With more training the gap narrows": "accuracy(longer) > accuracy(control) + 0.02",
        },
    },
}


def ask(kind, /, **fields):
    return {"type": kind, **fields}


def train(epochs):
    return ask("train", epochs=epochs)


def update(name, **settings):
    return ask("update", name=name, settings=settings)


def on(kind, *names):
    return ask(kind, names=list(names))


def setting(name, value):
    return ask("set", name=name, value=value)


def skip(source, target):
    return ask("wire", source=source, target=target, how="Add")


def watch(mode, *paths, inside=None):
    return ask("watch", view="view", watch={"mode": mode, "paths": paths, "inside": inside, "row": 0, "outcome": 0})


def off_and_on(edit):
    return [setting("repair", False), edit, ask("undo"), setting("repair", True), edit]


def shrink(flops):
    return ask("shrink", of="flops", fraction=flops, only=None, multiple_of=1, preview=False)


GRADIENTS = watch("gradients", "stem", "a1", "a3", "b3", "digit")

# What the page sends when the reader follows the text, by the cell that does the same in Python.
MOUSE = {
    "1_depth_and_width": {
        "small": [train(60)],
        "wide": [update("hidden_1", units=320), train(60)],
        "deep": [
            update("hidden_1", units=24),
            on("duplicate", "hidden_1"),
            on("duplicate", "hidden_1_copy"),
            train(60),
        ],
        "overfit": [train(200)],
        "cure": [
            ask("insert", class_name="GaussianNoise", settings={"stddev": 0.4}, after="point", before="hidden_1"),
            train(200),
        ],
    },
    "2_surgery": {
        "remove": off_and_on(on("remove", "hidden_2")),
        "narrow": off_and_on(update("hidden_1", units=32)),
        "widen": [*off_and_on(update("hidden_2", units=96)), watch("weights", inside="hidden_3"), train(5)],
        "race": [on("remove", "hidden_2"), update("hidden_1", units=32), train(15), ask("control", epochs=15)],
    },
    "3_inside_a_cnn": {
        "filters": [watch("weights", inside="conv_1"), train(10)],
        "maps": [watch("activations", "image", "conv_1", "pool", "conv_2", inside="conv_1")],
        "fewer": [ask("preview", gesture=update("conv_1", filters=1)), update("conv_1", filters=6)],
        "random": [on("reset", "conv_1"), on("freeze", "conv_1"), train(5)],
    },
    "4_skip_connections": {
        "plain": [GRADIENTS, train(10)],
        "one": [GRADIENTS, skip("a3", "digit")],
        "both": [GRADIENTS, skip("stem", "b1"), skip("add", "digit"), train(10)],
        "cut": [ask("compare", names=["start"]), on("remove", "b1", "b2", "b3", "add_1")],
    },
    "5_transfer_learning": {
        "head": [on("freeze", "conv_1", "conv_2", "features"), update("head", units=2), on("reset", "head"), train(50)],
        "control": [ask("control", epochs=5)],
        "graft": [on("freeze", "reader"), train(50)],
        "unfreeze": [
            on("unfreeze", "reader"),
            setting("learning_rate", 1e-4),
            train(20),
            ask("compare", names=["grafted"]),
        ],
    },
    "6_two_headed_agent": {
        "learn": [watch("weights", inside="advantage")],
        "stale": [ask("overlay", name="synced", shown=True)],
        "grow": [update("trunk", units=64), watch("weights", inside="advantage")],
        "cut": [on("remove", "value")],
    },
    "7_where_weights_live": {
        "train": [train(1)],
        "remove": [on("remove", "big_2"), ask("undo")],
        "checkpoint": [on("freeze", "stem", "big_1", "big_2", "big_3"), train(1), ask("checkpoint", name=None)],
        "budget": [on("remove", "big_1"), on("remove", "big_2"), ask("undo"), ask("undo")],
        "trip": [on("remove", "big_2")],
    },
    "8_inside_a_transformer": {
        "write": [train(7)],
        "look": [watch("weights", inside="block_1"), watch("weights", inside="block_2")],
        "heads": [update("block_2", num_heads=1), update("block_1", num_heads=1)],
        "blocks": [on("remove", "block_2"), on("remove", "block_1")],
    },
    "9_half_the_size": {
        "profile": [ask("profile")],
        "half": [shrink(0.5)],
        "teacher": [shrink(0.1), ask("teacher", name="full"), train(8)],
        "scratch": [ask("control", epochs=8), ask("compare", names=[None, "full", "half"])],
    },
}

# What a student could do to meet the goal of each lesson's last exercise.
SOLUTIONS = {
    "1_depth_and_width": """
        editor.repair = True
        editor.shrink(params=0.3)
        editor.learning_rate = 0.005
        editor.fit(epochs=40, verbose=0)
    """,
    "2_surgery": """
        editor.rewind("trained")
        editor.remove("hidden_2")
        editor.update("hidden_1", units=16)
        editor.fit(epochs=2, verbose=0)
    """,
    "3_inside_a_cnn": """
        editor.rewind("trained")
        editor.insert(layers.RandomTranslation(0, 0.2, fill_mode="wrap", interpolation="nearest"), after="image")
        editor.fit(epochs=6, verbose=0)
    """,
    "4_skip_connections": """
        editor.rewind("start")
        for before, name in [("b3", "c1"), ("c1", "c2"), ("c2", "c3")]:
            editor.insert(layers.Dense(32, "sigmoid", name=name), after=before)
        editor.insert(layers.Add(name="add"), before="digit", inputs=["c3", "stem"])
        editor.fit(epochs=10, verbose=0)
    """,
    "5_transfer_learning": """
        editor.rewind("pretrained")
        editor.freeze()
        editor.insert(layers.Dense(2, "softmax", kernel_initializer="zeros", name="parity"), after="head")
        editor.fit(epochs=30, verbose=0)
    """,
    "6_two_headed_agent": """
        editor.rewind("synced")
        editor.remove("trunk")
        editor.learning_rate = 0.03
        train(editor.fork(), tau=0.1, rounds=15)
    """,
    "7_where_weights_live": """
        editor.rewind("start")
        editor.freeze("big_1", "big_2", "big_3")
        editor.learning_rate = 0.01
        editor.fit(epochs=10, verbose=0)
    """,
    "8_inside_a_transformer": """
        editor.rewind("trained")
        editor.remove("block_2")
        editor.update("block_1", units=32)
        editor.fit(epochs=5, verbose=0)
        editor.learning_rate = 0.003
        editor.fit(epochs=2, verbose=0)
    """,
    "9_half_the_size": """
        editor.rewind("full")
        editor.shrink(flops=0.26)
        editor.shrink(params=min(1, 4000 / editor.model.count_params()))
        editor.fit(epochs=3, teacher="full", verbose=0)
    """,
}
