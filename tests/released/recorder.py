"""Functions shared by the recording scripts. See README.md.

`voxmood` and `helpers` are imported inside the functions, after `activate_checkout` has put a released checkout's
packages first on `sys.path`.
"""

import dataclasses
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).resolve().parent
PLACEHOLDER = b"@FOLDER@"
PARTS = ("read", "free")
LEVELS = ("mild", "moderate", "severe")
ENCODER_FAMILIES = ("whisper", "wav2vec2")
VIDEOS = {"s10": "calm.mp4", "s11": "furrowed.mp4"}

NETWORK_OPTIONS = (
    "width: 4, steps: 200, first_snapshot: 190, snapshot_every: 10, snapshots: 2, batch_size: 32, "
    "chunk_step: 4, precision: float32"
)
REGRESSION_SYSTEMS = """\
  video: {input: video, learner: rvm, pca: 1, standardise: false}
  present: {input: statistics, predicts: presence, learner: svm}
  hard-gate: {input: iv, pca: 2, learner: glm, gate: present}
  soft-gate: {input: iv, pca: 2, learner: glm, gate: present, gate_mode: soft}
  classes-of-scores: {input: statistics, predicts: class, learner: glm, pca: 3}
"""
KALDI_FEATURES_CONFIG = """\
inner_folds: 2
front_ends: {theirs: {existing: true, delta_window: 3}}
extractors: {iv: {num_gauss: 4, ivector_dim: 4, window: 1}}
vectors: {statistics: {kind: statistics}}
systems: {ivector: {input: iv}, statistics: {input: statistics}}
fusions: {both: [ivector, statistics]}
final: both
"""


def activate_checkout(checkout, version):
    """Import `voxmood` and `helpers` from `checkout`, without writing bytecode there. Exit unless it is `version`."""
    sys.path[:0] = [str(checkout / "pysrc"), str(checkout / "tests")]
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    import voxmood

    if not Path(voxmood.__file__).is_relative_to(checkout) or voxmood.__version__ != version:
        sys.exit(f"{checkout} is not a checkout of voxmood {version}. See {FIXTURES / 'README.md'}.")


@contextmanager
def create_work_directories():
    """Yield two temporary directories: one for training, and one for the files that become fixtures."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = [Path(temporary_directory, name).resolve() for name in ("scratch", "root")]
        for directory in directories:
            directory.mkdir()
        yield directories


def apply_spectral_tilt(samples, severity):
    """Attenuate high frequencies in place as `severity` rises from 0 to 1, so that tiny systems can learn it."""
    samples[1:] += (1.6 * severity - 0.8) * samples[:-1]
    return samples


def synthesize_speech(severity, seconds, seed):
    """Return 16 kHz samples of one synthetic voice, at a low amplitude that compresses well."""
    from voxmood.corpora.voice import Voice, speak

    rng = np.random.default_rng(seed)
    return apply_spectral_tilt(speak(Voice.draw(rng, seed % 2 == 0), severity, seconds, rng), severity) / 8


def get_severity(index):
    """Return a severity between 0 and 1 that belongs to the class `LEVELS[index % 3]`."""
    return (0.05, 0.4, 0.8)[index % 3] + 0.04 * (index % 5)


def write_vectors(path, severity_by_id):
    """Write a table of precomputed vectors: four noisy copies of each row's severity."""
    from helpers.recipe import write_rows

    rng = np.random.default_rng(len(severity_by_id))
    rows = [
        {"id": row_id} | {f"v{index}": round(severity + rng.normal(0, 0.2), 3) for index in range(4)}
        for row_id, severity in severity_by_id.items()
    ]
    write_rows(path, rows)


def write_encoders(output_directory):
    """Save a tiny encoder with random weights for each of `ENCODER_FAMILIES`."""
    import torch
    import transformers

    whisper = {"d_model": 8, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    whisper |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 500}
    whisper |= {"max_target_positions": 2, "vocab_size": 2, "begin_suppress_tokens": None}
    whisper |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    wav2vec2 = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    wav2vec2 |= {"conv_dim": (8,) * 7, "num_conv_pos_embedding_groups": 2, "num_conv_pos_embeddings": 8}
    for family, sizes, feature_extractor in (
        ("whisper", whisper, transformers.WhisperFeatureExtractor()),
        ("wav2vec2", wav2vec2, transformers.Wav2Vec2FeatureExtractor()),
    ):
        torch.manual_seed(0)
        network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        network.save_pretrained(output_directory / family)
        feature_extractor.save_pretrained(output_directory / family)


def write_mfcc_directory(data_directory, rows):
    """Write a Kaldi data directory for the sheet rows `rows`, and run steps/make_mfcc.sh on it."""
    from helpers.lists import write_files
    from helpers.recipe import run

    columns = {"wav.scp": "path", "utt2spk": "speaker", "utt2score": "score", "utt2split": "split"}
    tables = {table: "".join(f"{row['id']} {row[column]}\n" for row in rows) for table, column in columns.items()}
    write_files(data_directory, tables)
    run("steps/make_mfcc.sh", "--nj", 1, data_directory.name, cwd=data_directory.parent)


def write_external_features(data_directory, rows):
    """Write a Kaldi data directory as another toolkit would: with features, but no audio and no voxmood metadata."""
    write_mfcc_directory(data_directory, rows)
    shutil.rmtree(data_directory / "log")
    for name in ("wav.scp", "front_end.json", "quality", ".stamp.json"):
        (data_directory / name).unlink()
    for path in data_directory.glob(".voxmood*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def read_rating_rows(fixture_root):
    """Return the rows of recordings/ratings.csv, with absolute paths and the speaker as `id`."""
    from helpers.recipe import read_rows

    return [row | {"id": row["speaker"]} for row in read_rows(fixture_root / "recordings/ratings.csv")]


def load_fixture_model(fixture_root, model_name, system="final"):
    import voxmood

    encoders = {family: str(fixture_root / "encoders" / family) for family in ENCODER_FAMILIES}
    has_encoders = model_name in ("scores", "classes")
    return voxmood.load_model(fixture_root / "models" / model_name, system, encoders=encoders if has_encoders else None)


def serialize_score(score):
    """Return the fields of a `voxmood.Score` as JSON data, rounded to six decimals."""
    return json.loads(json.dumps(dataclasses.asdict(score)), parse_float=lambda text: round(float(text), 6))


def record_score_call(fixture_root, name, arguments, table_names, status=0):
    """Run steps/score.sh with `arguments`, and return a line of tables.jsonl with those of `table_names` it wrote."""
    from helpers.recipe import read_tsv, run

    output_directory = fixture_root / "tables"
    run("steps/score.sh", "--nj", 1, *arguments, output_directory.name, cwd=fixture_root, status=status)
    tables = {
        table: [
            {column: cell for column, cell in row.items() if column != "path"}
            for row in read_tsv(output_directory / table)
        ]
        for table in table_names
        if (output_directory / table).exists()
    }
    shutil.rmtree(output_directory)
    return {"name": name, "arguments": arguments, "status": status, "tables": tables}


def record_score_calls(fixture_root, calls, table_names, output_directory):
    """Write tables.jsonl for `calls`, the arguments of steps/score.sh by name. A `one-part` call must exit with 3."""
    records = [
        record_score_call(fixture_root, name, arguments, table_names, 3 if name.endswith("one-part") else 0)
        for name, arguments in calls.items()
    ]
    write_json_lines(output_directory / "tables.jsonl", records)


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def save_fixtures(fixture_root, finished_names, output_directory, checkout):
    """Copy the recordings, and archive the models and the entries `finished_names` of `fixture_root`."""
    shutil.copytree(fixture_root / "recordings", FIXTURES / "recordings", dirs_exist_ok=True)
    pack_archive(fixture_root, ["models", "encoders", "features"], output_directory / "models.tar.xz", checkout)
    pack_archive(fixture_root, finished_names, output_directory / "finished.tar.xz", checkout)


def pack_archive(fixture_root, names, archive_path, checkout):
    """Archive the entries `names` of `fixture_root`, with no local path in their contents.

    `fixture_root` becomes `PLACEHOLDER`. `checkout` and the Python environment, which job scripts name, become paths
    that do not exist. Raises `ValueError` if a binary file contains one of these, or if another local path remains.
    """
    replacements = {fixture_root: PLACEHOLDER, Path(sys.prefix): b"/removed/venv", checkout: b"/removed/voxmood"}
    paths = sorted(path for name in names for path in [fixture_root / name, *(fixture_root / name).rglob("*")])
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in filter(Path.is_file, paths):
            content = path.read_bytes()
            for local_path, replacement in replacements.items():
                if bytes(local_path) in content:
                    content.decode()  # a change of length would corrupt a binary file
                    content = content.replace(bytes(local_path), replacement)
            for local_path in (fixture_root.parent, FIXTURES):
                if bytes(local_path) in content:
                    raise ValueError(f"{path} contains the local path {local_path}")
            entry = tarfile.TarInfo(str(path.relative_to(fixture_root)))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
