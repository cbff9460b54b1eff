import dataclasses
import html.parser
import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import morphtools as mt
from morphtools.report import page
from morphtools.report.cpu_latency import Latency
from tests import kit

NAME = "in->hidden"
X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
Y = X[:, :2].argmax(1)


def build(library=keras):
    layers = library.layers
    body = [layers.Dense(16, name=NAME), layers.BatchNormalization(), layers.ReLU()]
    body += [layers.Dense(3, name="bare"), layers.Dense(2, "softmax", name="out")]
    model = library.Sequential([library.Input((4,)), *body])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.rows, self.charts, self.lines = set(), set(), [], [], []
        self._in_cell = False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.attributes.update(attributes)
        self.rows += [[]] * (tag == "tr")
        self._in_cell = tag == "td"
        if tag == "svg":
            self.charts.append(attributes["aria-label"])
        if tag == "polyline":
            self.lines.append(np.float32([p.split(",") for p in attributes["points"].split()]))

    def handle_data(self, text):
        if self._in_cell and text.strip():
            self.rows[-1].append(text)

    def row(self, start):
        return next(row[1:] for row in self.rows if row and row[0].startswith(start))


def scalars(folder):
    found = {}
    for record in tf.data.TFRecordDataset([str(path) for path in folder.glob("events.*")]):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            assert value.metadata.plugin_data.plugin_name == "scalars"
            found.setdefault(value.tag, {})[event.step] = float(tf.make_ndarray(value.tensor))
    return found


class ReportTest(parameterized.TestCase, tf.test.TestCase):
    def test_shrink(self):
        folder, model = pathlib.Path(self.create_tempdir()), build()
        result = mt.shrink(
            model, (X, Y), 0.5, 3, (2 * X, Y), score="gamma", batch_size=8, log_dir=folder
        )
        shown = Page((folder / "report.html").read_text("utf-8"))
        self.assertNoCommonElements(
            shown.tags | shown.attributes, {"script", "link", "src", "href"}
        )
        self.assertEqual(shown.row(NAME), ["16", str(result.model.get_layer(NAME).units)])
        flops = [kit.count_flops(each) for each in (model, result.model)]
        self.assertEqual(shown.row("FLOPs")[:2], list(map(str, flops)))
        right = np.mean(np.argmax(result.model(2 * X), 1) == Y)
        self.assertStartsWith(shown.row("Validation accuracy")[1], f"{right:.2%} [")
        self.assertAllGreater(np.float32(shown.row("CPU latency")[:2]), 0)
        self.assertIn("gamma", [row for row in shown.rows if row[:1] == ["bare"]][-1][1])
        self.assertEqual(
            shown.charts, ["Cost, in percent", "loss", "accuracy", "Channels by score"]
        )
        cost, budget = (line[:, 1] for line in shown.lines[:2])  # In pixels from the top.
        self.assertTrue(cost[0] < budget[0] <= cost[-1])

        logged = scalars(folder)
        self.assertEqual((logged["cost"][24], logged["budget"][24]), (flops[1], flops[0] / 2))
        self.assertEqual(list(logged["val_accuracy"]), [8, 16, 24])

    @parameterized.parameters(*kit.LIBRARIES)
    def test_callback(self, library):
        folder = pathlib.Path(self.create_tempdir())
        with kit.using(library) as module:
            model = build(module)
            model.compile(module.optimizers.SGD(0.0), model.loss, metrics=["accuracy"])
        kit.kill(model.layers[1], range(6))
        regularizer = mt.Regularizer(model)
        regularizer.attach(1e-4)
        callback = mt.callback(regularizer, folder, budget=0.5)
        history = model.fit(X, Y, epochs=2, callbacks=[callback], verbose=0).history
        logged = scalars(folder)
        self.assertAllClose(list(logged["loss"].values()), history["loss"])
        self.assertEqual(logged["cost"], dict.fromkeys([2, 4], 2 * (4 * 10 + 10 * 3 + 3 * 2)))
        self.assertAllClose(logged["strength"][4], 1e-4)
        self.assertEqual(Page((folder / "report.html").read_text("utf-8")).row(NAME), ["16", "10"])
        with self.assertRaisesRegex(mt.MorphtoolsError, "Expected the morphtools.Regularizer"):
            mt.callback(model, folder)

    def test_names_stay_text(self):
        name, folder = "<script>&amp;é", pathlib.Path(self.create_tempdir())
        result = mt.prune(build(), 0.5)
        frozen = [dataclasses.replace(result.frozen[0], layers=(name,), reason=name)]
        structure, logs = mt.Structure({name: [0]}, {name: 2}), {name: 1.0}
        metrics = {"metrics_before": logs, "metrics_after": logs, "history": [logs]}
        result = dataclasses.replace(result, structure=structure, frozen=frozen, **metrics)
        scores = np.ones(2), np.ones(2, bool)
        course = page.Course(name, name, [(0, 1)], name, *scores, Latency(problem=name))
        page.write(str(folder), result, course)
        for text in ((folder / "report.html").read_text("utf-8"), result._repr_html_()):
            self.assertNotIn("script", Page(text).tags)
            self.assertEqual(Page(text).row(name), ["2", "1"])

    def test_tables_in_a_notebook(self):
        model = build()
        result = mt.prune(model, 0.5)
        for shown in (result, result.structure):
            row = Page(shown._repr_html_()).row(NAME)
            self.assertEqual(row, ["16", str(result.model.get_layer(NAME).units)])
        self.assertIn("64", Page(mt.profile(model)._repr_html_()).row(NAME))
        checked = Page(mt.check(model, "prunable", score="gamma")._repr_html_())
        self.assertIn("bare", [cell for row in checked.rows for cell in row])


if __name__ == "__main__":
    tf.test.main()
