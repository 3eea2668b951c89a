"""Parquet in which any change is noticed.

Page checksums cover the cells, but neither the pages' headers nor the footer, where one bit can
drop rows or swap columns. So the footer also holds a seal: the SHA-256 of every other byte.
"""

import hashlib

import pyarrow as pa
import pyarrow.parquet as pq

_MARK = b"perfmodel-sha256:"
_DIGITS = 64


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    blank = table.replace_schema_metadata({b"seal": _MARK + b"0" * _DIGITS})
    pq.write_table(blank, sink, compression="zstd", write_page_checksum=True)
    return _sealed(sink.getvalue().to_pybytes())


def is_sealed(content: bytes) -> bool:
    return _MARK in content


def decode(content: bytes, columns: list[str] | None = None) -> pa.Table:
    """Raises ValueError if the file is damaged. Of `columns`, it gives those that it has."""
    if is_sealed(content) and content != _sealed(content):
        raise ValueError("the seal is broken")
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        table = file.read(columns, use_threads=False)  # this may be someone's training process
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from None
    if len(table) != file.metadata.num_rows:
        raise ValueError("rows are missing")
    return table


def _sealed(content: bytes) -> bytes:
    before, mark, rest = content.rpartition(_MARK)
    after = rest[_DIGITS:]
    return b"".join((before, mark, hashlib.sha256(before + after).hexdigest().encode(), after))
