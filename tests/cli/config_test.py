import pathlib

from absl.testing import absltest, parameterized

from morphtools import MorphtoolsError
from morphtools.cli.config import Function, read_config

SAMPLES = pathlib.Path(__file__).parents[1] / "samples"
SOURCES = "model: nets:build\ndata: nets.more:load\n"


class ConfigTest(parameterized.TestCase):
    def read(self, content):
        self.folder = pathlib.Path(self.create_tempdir("a földer").full_path)
        (self.folder / "my net.keras").touch()
        path = self.folder / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    def test_stored_sample_of_version_1(self):
        config = read_config(SAMPLES / "config_v1.yaml")
        self.assertEqual(
            dict(config),
            {
                "version": 1,
                "model": Function("nets", "build", SAMPLES),
                "data": Function("nets", "load", SAMPLES),
                "budget": 3e8,
                "out": SAMPLES / "small",
                "epochs": 5,
                "batch_size": 32,
                "steps_per_epoch": 100,
                "learning_rate": 0.001,
                "round_to": 8,
                "min_width": 1,
                "trust": False,
                **dict.fromkeys(
                    ["tpu", "zone", "project", "devices", "precision", "method", "distill"]
                ),
                **dict.fromkeys(["runtime", "threads", "xla", "factor"]),
                "steps_per_call": 32,
                "cost": "latency",
                "score": "group_lasso",
                "l1_fraction": 0.25,
                "hardware": "V100",
                "inference_batch": 8,
                "keep": ["stem"],
                "tie": [["a", "b"]],
                "input_boundary": ["c"],
                "output_boundary": ["d", "e"],
                "loss": "sparse_categorical_crossentropy",
                "from_logits": True,
                "metrics": ["accuracy"],
                "rescale": 1 / 255,
                "validation_split": 0.1,
                "seed": 7,
            },
        )

    @parameterized.parameters(
        ("0.25", 0.25),
        (".25", 0.25),
        ("'25 %'", 0.25),
        ("1/4", 0.25),
        ("1e-3", 0.001),
        ("7%", 0.07),
        ("300M", 3e8),
        ("1.1g", 1.1e9),
        ("1_000_000", 1e6),
        ("010", 10),
    )
    def test_numbers_as_people_write_them(self, text, budget):
        self.assertEqual(self.read(f"{SOURCES}budget: {text}").budget, budget)

    @parameterized.parameters("utf-8", "utf-8-sig", "utf-16")
    def test_encodings_line_ends_case_and_relative_paths(self, encoding):
        text = (
            "Model: my net.keras\r\ndata: a:b\r\nBUDGET: 1\r\ncost: FLOPs\r\nloss:\r\nround-to: 8"
        )
        config = self.read(text.encode(encoding))
        self.assertEqual(config.model, self.folder / "my net.keras")
        self.assertEqual(config.out, self.folder / "runs" / "run")
        self.assertEqual((config.cost, config.loss, config.round_to), ("flops", None, 8))

    def test_a_runtime_of_ones_own_is_looked_for_beside_the_config(self):
        config = self.read("model: a:b\ndata: a:c\nbudget: 0.5\nruntime: clocks:seconds")
        self.assertEqual(config.runtime, Function("clocks", "seconds", self.folder))

    def test_no_break_space_after_a_key(self):
        self.assertEqual(self.read(f"{SOURCES}budget:\xa00.5").budget, 0.5)

    def test_home_folder(self):
        self.assertEqual(self.read(f"{SOURCES}budget: 1\nout: ~/x").out, pathlib.Path.home() / "x")

    @parameterized.parameters(
        (f"{SOURCES}budgte: 1", "budgte: unknown key. Did you mean 'budget'"),
        (SOURCES, "budget: this key is required"),
        (f"{SOURCES}budget: 0,25", "budget: 0,25 has a comma. Write 0.25"),
        (f"{SOURCES}budget: 150%", "at most 100%"),
        (f"{SOURCES}budget: 0", "budget: .* greater than 0"),
        (f"{SOURCES}budget: nan", "budget: expected a number"),
        (f"{SOURCES}budget: 1/0", "budget: expected a number"),
        (f"{SOURCES}budget: [1]", "budget: "),
        (f"{SOURCES}budget: 1\nepochs: 2.5", "epochs: .*integer"),
        (f"{SOURCES}budget: 1\nBudget: 2", "line 4: the key 'budget' is repeated"),
        (f"{SOURCES}budget: 1\nversion: 2", "reads up to 1"),
        (f"{SOURCES}budget: [1", "line 3"),
        ("model: gone.keras\ndata: a:b\nbudget: 1", "model: .*gone.keras does not exist"),
        ("model: !!python/object/apply:os.getcwd []\ndata: a:b\nbudget: 1", "expected a path"),
        ("```yaml\nbudget: 1\n```", "line 1: .* reads: '```yaml'"),
        ("", "key: value"),
        (f"{SOURCES}budget: 1\nmethod: Salience", "Did you mean 'saliency'"),
        (b"model: caf\xe9", "Save it as UTF-8"),
    )
    def test_mistakes_name_the_file_and_the_key(self, content, message):
        with self.assertRaisesRegex(MorphtoolsError, f"(?s)run.yaml.*{message}"):
            self.read(content)

    def test_limits_on_size_nesting_and_aliases(self):
        doubling = "".join(f"k{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
        for content, message in (
            ("#" * (2**20 + 1), "limit of 1 MiB"),
            (f"keep: {'[' * 5000}{']' * 5000}", "nested more than 20"),
            (f"k0: &a0 [x]\n{doubling}", "more than 100,000 values"),
        ):
            with self.assertRaisesRegex(MorphtoolsError, f"run.yaml.*{message}"):
                self.read(content)


if __name__ == "__main__":
    absltest.main()
