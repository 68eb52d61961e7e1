"""Files of requests, as services log them and as spreadsheets save them."""

from pathlib import Path

import pytest

from neuronscope.profiler.planning.request_files import MAX_FILE_BYTES, read_requests
from neuronscope.traces.errors import FileError, InputError


def read(text):
    Path("requests").write_text(text)
    return read_requests(Path("requests"))


def with_times(name, times):
    return f"{name},prompt_tokens,output_tokens\n" + "".join(f'"{time}",5,3\n' for time in times)


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5,1200,7\n2023-11-17 00:00:01,30,9\n",
        "Monday's load\n\nTokens out;Arrival (s);Tokens in\n9;2,0;30\n;;\n7;0,5;1.200\n",
        'time_ms,prompt,Input length,Output length\n0,Hello,"1,200",7\n"1,500",Bye,30,9\n',
        "Date\tTime\tISL\tOSL\n16.11.2023\t23:59:59,5\t1 200\t7.0\n17.11.2023\t00:00:01\t30\t9.0\n",
        '{"timestamp":1500,"input_length":30,"output_length":9}\n{"timestamp":0,"input_length":1200,"output_length":7}',
    ],
)
def test_each_spelling_gives_the_same_two_requests(text):
    load = read(text)

    assert load.arrival_s.tolist() == [0, 1.5]
    assert load.prompt_tokens.tolist() == [1200, 30]
    assert load.output_tokens.tolist() == [7, 9]


@pytest.mark.parametrize(
    ("name", "times", "gap_s"),
    [
        ("time", ["1700000000000", "1700000002000"], 2),
        ("time_days", ["45246.25", "45246.5"], 6 * 3600),
        ("time", ["59:59.5", "00:01.0"], 1.5),
        ("time", ["23:59:58", "0:00:01"], 3),
        ("time", ["1/2/2024 11:59:59 AM", "1/2/2024 12:00:03 PM"], 4),  # Either reading of the date gives this gap.
        ("time", ["2024-03-31T01:59:59+01:00", "2024-03-31T01:00:04Z"], 5),
    ],
)
def test_times_are_read_in_their_own_unit(name, times, gap_s):
    assert read(with_times(name, times)).arrival_s.tolist() == pytest.approx([0, gap_s])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_times("time", ["1/2/2024 10:00:00", "1/3/2024 10:00:00"]), "line 3: .* which is the day"),
        (with_times("time", ["11/16/2023 18:15", "11/16/2023 18:15"]), "line 2: .* no seconds"),
        (with_times("time", ["18:15", "18:16"]), "line 2: .* hours or minutes"),
        (with_times("time", ["50:00.0", "10:00.0"]), "line 3: .* which hour"),
        (with_times("time", ["45246.76", "45246.77"]), "line 2: .* time_s or time_days"),
        (with_times("time", ["1.70016E+12"]), "line 2: .* rounded"),
        (with_times("time", ["0", "1,500"]), "line 3: .* decimals or thousands"),
        (with_times("time", ["0", "########"]), "line 3: time is '####"),
        (with_times("time", ["1700000000", "1700000001", "0"]), "line 4: .* over a year"),
        ("time;input;output\n0;5;3\n1.500;5;3", "line 3: .* decimals or thousands"),
        ("timestamp,input_length,output_length\n0,5,3", "timestamp_ms or timestamp_s"),
        ("time,input,output\n0,5,3\n1,-5,3", "line 3: input is '-5'"),
        ("time,input,output\n0,5,2.5", "line 2: output is '2.5'"),
        ("time,input,output\n0,5", "line 2 has no output"),
        ("time,input_tokens,prompt_tokens,output\n0,5,5,3", "either input_tokens or prompt_tokens"),
        ("a,b,c\n0,5,3", "no header row"),
        ('{"time":0,"input":5,"output":3}\n{"time":1,', "line 2: .* one JSON object"),
        ('[{"time":0,"input":5,"output":3}]', "line 1: .* one JSON object"),
        ('# A comment\n{"time":null,"input":5,"output":3}', "line 2 has no time"),
        ('{"time":0,"input":5,"output":3,"hash_ids":[0.5]}', "line 1: hash_ids"),
    ],
)
def test_a_bad_or_unclear_row_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_blocks_stay_with_their_request_when_rows_are_sorted():
    load = read(
        '{"timestamp": 9, "input_length": 600, "output_length": 1, "hash_ids": [0, 2]}\n'
        '{"timestamp": 4, "input_length": 500, "output_length": 1, "hash_ids": [0]}\n'
    )

    assert (load.prefix_blocks, load.block_tokens) == ([(0,), (0, 2)], 512)


def test_no_tokens_count_as_one_unless_nothing_is_generated():
    load = read("time,input,output\n0,0,4\n1,6,0")

    assert (load.prompt_tokens.tolist(), load.output_tokens.tolist()) == ([1, 6], [4, 1])
    assert read("time,input,output\n0,6,0").output_tokens.tolist() == [0]


def test_a_file_over_the_limit_is_refused():
    with Path("large").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)

    with pytest.raises(FileError, match="limit of 32 MiB"):
        read_requests(Path("large"))
