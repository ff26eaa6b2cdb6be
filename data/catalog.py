"""The public data sets that have presets. `recognition.py` defines the digests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Corpus:
    title: str
    clip_count: int
    label_limit: float  # the maximum absolute label
    video_digest: str  # digest of the video ids, unchanged by a new split or a few dropped clips
    text_sketch: str  # the smallest transcript hashes, which also match when the ids are missing
    content_digest: str  # digest of each clip's split, transcript and label
    label_digests: tuple[str, ...]  # for each standard split, a digest of its clips' ids and labels


CORPORA = {
    "mosi": Corpus(
        "CMU-MOSI",
        2199,
        3,
        "f2a31ee2c33bee03",
        "00151a2 0034d37 0053c62 00cc391 00da623 010924b 0150c9d 017272b 0177bf6 018bb53 019d152 01a2ca0",
        "6e02f21673fc3953",
        ("2bab53eb525fe96b", "ba06c0d812c7a63e", "a6e72661e5d86def"),
    ),
    "mosei": Corpus(
        "CMU-MOSEI",
        22856,
        3,
        "447ad65b15bdfe15",
        "00022f6 0002f47 00075f7 0007644 000d687 0012c86 0018eab 0019481 001a311 001af8a 001b9b1 001ce47",
        "a8787461670d7699",
        ("1ad33047aa63345b", "0a846a00b0205c84", "9cdddc8d5e8c76d3"),
    ),
    "sims": Corpus(
        "CH-SIMS",
        2281,
        1,
        "5ead88a509e75cff",
        "000f46a 0028ec4 00375a8 0045ee3 00519a6 0062438 007e697 008f42b 00a8583 00c9f58 00d050c 00e48c7",
        "4ad7e37ea00ddb8a",
        ("a6dfdc9763f5e100", "e64f384c5ddfdf04", "8d914a2ebbca3adb"),
    ),
}

# MMSA's files, by SHA-256.
OFFICIAL_FILES = {
    "78e0f8b5ef8ff71558e7307848fc1fa929ecb078203f565ab22b9daab2e02524": ("mosi", "unaligned_50.pkl"),
    "d3994fd25681f9c7ad6e9c6596a6fe9b4beb85ff7d478ba978b124139002e5f9": ("mosi", "aligned_50.pkl"),
    "ad8b23d50557045e7d47959ce6c5b955d8d983f2979c7d9b7b9226f6dd6fec1f": ("mosei", "unaligned_50.pkl"),
    "45eccfb748a87c80ecab9bfac29582e7b1466bf6605ff29d3b338a75120bf791": ("mosei", "aligned_50.pkl"),
    "c9e20c13ec0454d98bb9c1e520e490c75146bfa2dfeeea78d84de047dbdd442f": ("sims", "unaligned_39.pkl"),
}
