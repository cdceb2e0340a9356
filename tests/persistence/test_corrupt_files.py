"""`load` raises `ValueError` for a corrupt file, before its data can reach a kernel."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest

import gpucluster as gc
from tests.support.saved_models import CASES, MODEL_DIRECTORY

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpucluster"


def read_members(case):
    with zipfile.ZipFile(MODEL_DIRECTORY / f"{case}.gpucluster") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def write_with_changed_array(path, case, name, change):
    members = read_members(case)
    array = np.load(io.BytesIO(members[f"{name}.npy"]))
    return write_archive(path, members | {f"{name}.npy": encode_npy(change(array))})


def write_with_replaced_text(path, case, old, new):
    members = read_members(case)
    text = json.dumps(json.loads(members["model.json"]))
    assert old in text
    return write_archive(path, members | {"model.json": text.replace(old, new)})


def test_every_truncation_raises(path):
    content = (MODEL_DIRECTORY / "KMeans.gpucluster").read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="is damaged" if length >= 40 else "is not a model"):
            gc.load(path)


def test_flipped_bit_raises_or_has_no_effect(path):
    gc.save(gc.load(MODEL_DIRECTORY / "KMeans.gpucluster"), path)
    content = path.read_bytes()
    n_rejected = 0
    for offset in range(len(content)):
        path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << offset % 8]) + content[offset + 1 :]
        )
        try:
            model = gc.load(path)
        except ValueError as error:
            assert str(error).startswith(f"{path} is damaged: "), offset
            n_rejected += 1
        else:  # the bit is in unused ZIP metadata, such as a timestamp
            gc.save(model, path)
            assert path.read_bytes() == content, offset
    assert n_rejected > 0.8 * len(content)


def test_flipped_bit_in_large_array_raises(path):
    gc.save(
        gc.load(MODEL_DIRECTORY / "KMeans.gpucluster"), path, extras={"zeros": np.zeros(100_000)}
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"damaged: Bad CRC-32 for file 'extras/zeros\.npy'"):
        gc.load(path)


@pytest.mark.parametrize("case", CASES)
def test_missing_array_or_wrong_shape_or_dtype_raises(case, path):
    members = read_members(case)
    for member in members.keys() - {"model.json"}:
        with pytest.raises(ValueError, match=r"damaged: the array .* is missing"):
            gc.load(write_archive(path, {k: v for k, v in members.items() if k != member}))
        name = member.removesuffix(".npy")
        changes = [lambda a: a[None], lambda a: a.astype(object), lambda a: a.astype(complex)]
        if "KMeans" not in case and "nested" not in case and name != "labels_":
            # k-means stores no second per-row array to validate the length of its labels against.
            changes.append(lambda a: a[..., :-1])
        for change in changes:
            with pytest.raises(ValueError, match="is damaged"):
                gc.load(write_with_changed_array(path, case, name, change))


def make_first_element_setter(value):
    def set_first_element(array):
        array.flat[0] = value
        return array

    return set_first_element


@pytest.mark.parametrize(
    "case, name, change",
    [
        ("DBSCAN", "core_sample_indices_", make_first_element_setter(48)),
        ("DBSCAN-sparse", "components_/indices", make_first_element_setter(3)),
        ("DBSCAN-sparse", "components_/indptr", lambda a: a[::-1]),
        ("MiniBatchKMeans", "centre_weights", make_first_element_setter(np.nan)),
        ("MiniBatchKMeans", "centre_weights", lambda a: a[1:]),
        ("HDBSCAN", "merge_children", make_first_element_setter(10**6)),
        ("HDBSCAN", "merge_children", lambda a: a[::-1]),
        ("HDBSCAN", "merge_children", np.zeros_like),
        ("HDBSCAN", "merge_sizes", make_first_element_setter(48)),
        ("HDBSCAN", "merge_heights", make_first_element_setter(np.nan)),
        ("HDBSCAN", "merge_heights", lambda a: a[::-1]),
        ("HDBSCAN", "fitted_labels", make_first_element_setter(48)),
        ("HDBSCAN-gaps", "row_faults", make_first_element_setter(-2)),
        ("AgglomerativeClustering-single", "merge_edges", make_first_element_setter(-1)),
        ("AgglomerativeClustering-single", "merge_edges", np.zeros_like),
        ("AgglomerativeClustering-single", "merge_edges", lambda a: a[:, ::-1]),
        ("FeatureAgglomeration", "labels_", make_first_element_setter(2)),
        ("Birch", "node_sizes", make_first_element_setter(0)),
        ("Birch", "node_sizes", lambda a: np.array([1] * (len(a) - 1) + [a.sum() - len(a) + 1])),
        ("Birch", "leaf_order", np.zeros_like),
        ("Birch", "entry_means", make_first_element_setter(np.inf)),
        ("Birch", "entry_counts", make_first_element_setter(0)),
    ],
)
def test_out_of_range_index_or_invalid_tree_raises(case, name, change, path):
    with pytest.raises(ValueError, match="is damaged"):
        gc.load(write_with_changed_array(path, case, name, change))


@pytest.mark.parametrize(
    "case, old, new, message",
    [
        ("KMeans", '"version": 1', '"version": 2', "newer gpucluster.*format version 2"),
        ("KMeans", '"version": 1', '"version": "1"', "damaged.*no format version"),
        ("KMeans", '"estimator": "KMeans"', '"estimator": "os.getcwd"', "estimator 'os.getcwd'"),
        ("KMeans", '"tol"', '"unknown_parameter"', "newer gpucluster.*'unknown_parameter'"),
        ("KMeans", '"n_iter_"', '"__class__"', "entry '__class__'"),
        ("KMeans", '"n_clusters": 3', '"n_clusters": -3', "damaged.*n_clusters"),
        ("KMeans", '"n_features_in_": 3', '"n_features_in_": 4', "damaged.*cluster_centers_"),
        ("KMeans", '"device_": "cpu", ', "", "damaged: device_ is missing"),
        ("KMeans", '"state"', '"other"', "damaged: 'state' is missing"),
        ("KMeans", '"state": {', '"state": {}, "other": {', "damaged"),
        ("KMeans", '"case": "KMeans"', '"again": {"array": "labels_.npy"}', "damaged"),
        ("KMeans", '"KMeans"}', "[" * 5000, "damaged"),
        ("FeatureAgglomeration", '"mean"', '"load"', "function 'load'"),
        ("AgglomerativeClustering", '"n_clusters"', '"memory": ".", "n_clusters"', "'memory'"),
        ("MiniBatchKMeans-stream", '"pos": ', '"pos": 999', "damaged.*position"),
        ("HDBSCAN", '"min_cluster_size": 4, "cl', '"min_cluster_size": 0, "cl', "damaged"),
        ("HDBSCAN", '"fitted_min_samples": 4', '"fitted_min_samples": 49', "damaged"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_model_json_raises(case, old, new, message, path):
    with pytest.raises(ValueError, match=message):
        gc.load(write_with_replaced_text(path, case, old, new))


def test_oversized_declaration_raises_before_allocating(path):
    members = read_members("KMeans")
    oversized = members["labels_.npy"].replace(b"(48,), }" + 12 * b" ", b"(48000000000000,), }")
    with pytest.raises(ValueError, match=r"size of labels_\.npy does not match its shape"):
        gc.load(write_archive(path, members | {"labels_.npy": oversized}))
    with pytest.raises(ValueError, match="compressed"):
        gc.load(write_archive(path, members, zipfile.ZIP_DEFLATED))
    content = bytearray(write_archive(path, members).read_bytes())
    content[content.rindex(b"PK\x01\x02") + 27] = 0x7F  # the top byte of the last member's size
    path.write_bytes(content)
    with pytest.raises(ValueError, match="it declares 2,130,"):
        gc.load(path)


def test_non_model_files_raise(path):
    path.write_bytes(pickle.dumps(gc.KMeans()))
    with pytest.raises(ValueError, match=r"not a model that gpucluster\.save wrote.*a pickle"):
        gc.load(path)
    for members in {}, {"X.npy": encode_npy(np.eye(2))}, {"model.json": "{}"}, {"model.json": "[]"}:
        with pytest.raises(ValueError, match="not a model"):
            gc.load(write_archive(path, members))
    with pytest.raises(FileNotFoundError):
        gc.load(path.with_name("missing"))


def test_big_endian_fortran_array_loads(path):
    expected = gc.load(MODEL_DIRECTORY / "KMeans.gpucluster").cluster_centers_
    swapped = write_with_changed_array(
        path, "KMeans", "cluster_centers_", lambda a: np.asfortranarray(a, ">f8")
    )
    centers = gc.load(swapped).cluster_centers_
    assert centers.flags.c_contiguous and centers.tobytes() == expected.tobytes()
