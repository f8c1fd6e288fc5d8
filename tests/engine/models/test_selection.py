"""Which file of a repo is taken, for the ways in which repos name their files."""

import pytest

from expertd.engine.models.selection import Selection

SIDECARS = [
    "MTP/m-Q8_0-MTP.gguf",
    "MTP/m-Q8_0.gguf",
    "m-Q8_0-MTP.gguf",
    "m-Q8_0.mtp.gguf",
    "m-mtp-Q8_0.gguf",
    "mtp-m-Q8_0.gguf",
    "Q8_0/mtp-m-Q8_0.gguf",
    "eagle3-m-Q8_0.gguf",
    "EAGLE3/m-Q8_0.gguf",
    "m-eagle3-Q8_0.gguf",
    "m-Q8_0-eagle.gguf",
    "dflash-m-Q8_0.gguf",
    "m-DFlash2-Q8_0.gguf",
    "dspark/m-Q8_0.gguf",
    "draft/m-Q8_0.gguf",
    "mmproj-Q8_0.gguf",
    "mmproj/m-Q8_0.gguf",
    "m.mmproj-Q8_0.gguf",
    "imatrix-m-Q8_0.gguf",
    "m-BF16-imatrix.gguf",
    "m.imatrix.gguf",
]


@pytest.mark.parametrize("sidecar", SIDECARS)
def test_a_sidecar_is_taken_only_by_its_name(sidecar):
    files = [sidecar, "m-Q8_0.gguf"]
    assert Selection("Q8_0").pick(files) == Selection().pick(files) == "m-Q8_0.gguf"
    assert Selection(sidecar).pick(files) == Selection("Q8_0", file=sidecar).pick(files) == sidecar

    files = [sidecar, "m-Q6_K.gguf"]
    assert Selection().pick(files) == "m-Q6_K.gguf"
    assert Selection("Q8_0").pick(files) is Selection("BF16").pick(files) is None


@pytest.mark.parametrize(
    "pattern",
    [
        "m-MTP-{}.gguf",
        "m-{}-mtp.gguf",
        "Eagle-7B-{}.gguf",
        "m-DRAFT-0.5B-{}.gguf",
        "m-{}-imatrix.gguf",
        "imatrix/m-{}.gguf",
    ],
)
def test_a_model_may_have_a_sidecars_word_in_its_name(pattern):
    q4, q8 = pattern.format("Q4_K_M"), pattern.format("Q8_0")
    files = [q4, q8, "mmproj-F16.gguf", "m.imatrix.gguf", q8.replace(".gguf", "-MTP.gguf")]
    assert (Selection().pick(files), Selection("Q8_0").pick(files)) == (q4, q8)


def test_a_model_made_with_an_imatrix_comes_after_the_plain_one():
    files = ["m-IQ2_M-imatrix.gguf", "m-Q4_K_M-imatrix.gguf", "m-Q4_K_M.gguf"]
    assert [Selection(quant).pick(files) for quant in ("IQ2_M", files[1], "Q4_K_M")] == files


def test_a_name_may_be_any_split_and_lack_its_folder():
    files = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert Selection("M-q6_k-00002-of-00002.gguf").pick(files) == files[0]
    assert Selection(file=files[1]).pick(files) == files[0]
    assert Selection(file=files[0]).pick(files[:1]) is None


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, "MTP/m-Q4_0-MTP.gguf"),
        ("Q8_0", "MTP/m-Q8_0-MTP.gguf"),
        ("UD-Q8_K_XL", "MTP/m-Q8_0-MTP.gguf"),
        ("IQ2_M", "MTP/m-Q4_0-MTP.gguf"),
        ("F16", "MTP/m-BF16-MTP.gguf"),
        ("m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("typo.gguf", None),
    ],
)
def test_the_head_is_the_nearest_in_bits(quant, expected):
    heads = [f"MTP/m-{each}-MTP.gguf" for each in ("BF16", "Q4_0", "Q8_0")]
    files = [*heads, "m-Q4_K_M.gguf", "m-Q8_0.gguf", "eagle3-m-Q4_K_M.gguf", "mmproj-m-MTP-F16.gguf"]
    assert Selection(quant, head="mtp").pick(files) == expected


def test_a_shared_head_comes_first_and_gemmas_assistant_is_a_head():
    files = ["m-Q4_0.gguf", "MTP/mtp-m-Q4_0.gguf", "MTP/mtp-m-shared-Q8_0.gguf", "m-assistant-Q4_K_M.gguf"]
    assert Selection("Q4_0", head="mtp").pick(files) == files[2]
    assert [Selection(head=head).pick(files[::3]) for head in (None, "mtp")] == files[::3]


def test_a_repo_with_no_head_gives_the_model_which_may_hold_one():
    assert Selection("Q8_0", head="mtp").pick(["m-MTP-Q4_0.gguf", "m-MTP-Q8_0.gguf"]) == "m-MTP-Q8_0.gguf"


@pytest.mark.parametrize(
    ("quant", "others", "expected"),
    [
        (None, [], "m-Q4_K_M.gguf"),
        (None, ["mmproj-F32.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("m-Q4_K_M.gguf", ["mmproj-F16.gguf", "m.mmproj-Q8_0.gguf"], "m.mmproj-Q8_0.gguf"),
        ("Q8_0", ["mmproj-Q8_0.gguf", "big/mmproj-F16.gguf"], "big/mmproj-F16.gguf"),
        ("Q8_0", ["mmproj-F16.gguf", "small/mmproj-Q8_0.gguf"], "mmproj-F16.gguf"),
        (None, ["mmproj/m-F16.gguf"], "mmproj/m-F16.gguf"),
        ("Q2_K", ["mmproj-F16.gguf"], None),
    ],
)
def test_the_projector_is_the_nearest_in_folder_and_then_in_bits(quant, others, expected):
    assert Selection(quant, head="mmproj").pick(["m-Q4_K_M.gguf", "big/m-Q8_0.gguf", *others]) == expected
