"""What the tests of exact rows share between layers."""

import pyarrow as pa
import pyarrow.parquet as pq


def write(path, table, rows_at_once=7):
    """Returns it as the format holds it."""
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows_at_once)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=rows_at_once)
    return read(path)


def read(path):
    if path.suffix == ".arrow":
        return pa.ipc.open_file(path).read_all()
    file = pq.ParquetFile(path)
    return pa.concat_tables(map(file.read_row_group, range(file.num_row_groups)))
