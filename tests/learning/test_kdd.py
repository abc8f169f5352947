import gzip

import pytest

from cisa.errors import CisaError
from cisa.learning.data.kdd import FEATURES, read_kdd

HTTP_RECORD = "0,tcp,http,SF,200,4000" + ",0" * 34 + ",0.25"
ICMP_RECORD = "2,icmp,ecr_i,SF,1000,0" + ",1" * 35
LABELLED_RECORDS = f"{HTTP_RECORD},normal.\n{ICMP_RECORD},smurf.\n"
HEADER = ",".join(FEATURES)


def read_content(tmp_path, content):
    path = tmp_path / "data"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_kdd(path)


@pytest.mark.parametrize(
    "content",
    [
        LABELLED_RECORDS,
        gzip.compress(LABELLED_RECORDS.encode()),
        "\ufeff" + LABELLED_RECORDS.replace("\n", "\r\n\r\n"),
        f"Monday's records\n\n{HEADER.upper()},Class\n{LABELLED_RECORDS}",
        f"{HTTP_RECORD},normal,21\n{ICMP_RECORD},smurf,18",
        f"{HTTP_RECORD},normal\n{ICMP_RECORD},smurf\n".replace(",", ";").replace(".", ","),
        LABELLED_RECORDS.replace(",", ", "),
        LABELLED_RECORDS.replace("\n", "\r"),
    ],
    ids=["plain", "gzip", "windows", "header", "nsl", "semicolons", "spaces", "returns"],
)
def test_format_variants_give_the_same_columns(tmp_path, content):
    frame = read_content(tmp_path, content)
    assert frame.columns == [*FEATURES, "label"]
    assert frame.select("service", "src_bytes", FEATURES[-1], "label").rows() == [
        ("http", 200, 0.25, "normal"),
        ("ecr_i", 1000, 1, "smurf"),
    ]


@pytest.mark.parametrize("header", ["", HEADER + "\n"], ids=["bare", "header"])
def test_labels_are_optional(tmp_path, header):
    assert read_content(tmp_path, f"{header}{HTTP_RECORD}\n").shape == (1, 41)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "not in the KDD format"),
        (HTTP_RECORD.removesuffix(",0.25"), "missing: dst_host_srv_rerror_rate"),
        (f"{HTTP_RECORD}\n\n{HTTP_RECORD.replace('200', 'many')}", "line 3: src_bytes is not a number: many"),
        (f"{HTTP_RECORD}\n{HTTP_RECORD}\n0,tcp,http", "line 3: no value for flag"),
        (gzip.compress(LABELLED_RECORDS.encode())[:-12], "is cut off"),
        (
            HTTP_RECORD.replace(",", ";").replace(".", ",").replace("4000", "4.000"),
            "remove thousands marks: 4.000",
        ),
    ],
    ids=["empty", "other", "narrow", "non_numeric", "short_row", "truncated_gzip", "thousands"],
)
def test_invalid_file_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(CisaError, match=message):
        read_content(tmp_path, content)
