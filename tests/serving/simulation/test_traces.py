"""Trace files, as people and spreadsheets save them."""

import json

import pytest

from serving.simulation import Request, SimulationError, assign, read_trace

HEADER = "arrival_s,input_tokens,output_tokens\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
MOONCAKE = "timestamp,input_length,output_length,hash_ids\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "day.csv").write_bytes(text.encode(encoding))
        return read_trace(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "0,1200,30\n1.5,40,5\n",
        HEADER + "1.5,40,5\n0,1.2E+03,30",
        "\ufeff" + HEADER.replace("\n", "\r\n") + "0,1200,30\r\n1.5,40,5\r\n",
        "Arrival (s);Input Tokens;OUTPUT_TOKENS\n0;1200;30\n1,5;40;5\n",
        "output_tokens\tnote\tarrival_ms\tinput_tokens\n30\t\t0\t1200\n5\ta, b\t1500\t40\n",
        "Traffic, by day,\n\n" + HEADER + ',,\n0, "1,200", 30.0\n\n' + HEADER + "1.5,40,5,\n",
        HEADER + "1700000000,1200,30\n1700000001.5,40,5\n",
        AZURE + "2023-11-16 23:59:59.2500000,1200,30\n2023-11-17 00:00:00.7500000,40,5\n",
        AZURE + "2023-11-16T10:00:00Z,1200,30\n2023-11-16T11:00:01.5+01:00,40,5\n",
        AZURE + "11/16/2023 11:59:59 PM,1200,30\n11/17/2023 12:00:00.5 AM,40,5\n",
        AZURE + "16 Nov 2023 10:00:00 UTC,1200,30\n16-NOV-2023 11:00:01.5 +01:00,40,5\n",
        AZURE + "1899-12-30 10:00,1200,30\n1899/12/30 10:00:01.5,40,5\n",
        AZURE + "01.02.2024 10:00,1200,30\n01.02.2024 10:00:01.5,40,5\n",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5270414,ChatGPT,1200,30,1230,API log\n5270415.5,GPT-4,40,5,45,Conversation log\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n"
        "5,a,3,ChatGPT,1200,30\n6.5,,1,GPT-4,40,5\n",
        '{"timestamp": 0, "input_length": 1200, "output_length": 30}\n\n'
        '{"output_length": 5, "input_length": 40, "timestamp": 1500, "tenant": null}\n',
    ],
)
def test_the_same_trace_however_it_is_saved(read, text):
    requests = read(text)
    assert assign(requests, model=None) == [Request(0, 1200, 30, "day"), Request(1.5, 40, 5, "day")]
    models = ["ChatGPT", "GPT-4"] if "Model" in text else [None, None]
    assert [request.model for request in requests] == models


def test_the_optional_columns(read):
    text = HEADER.strip() + ",tenant,objective,max_tokens,ttft_ms\n2,9,0,007,batch,64,250\n3,9,1\n"
    assert read(text) == [
        Request(2, 9, 1, "007", "batch", ttft=0.25, max_tokens=64),
        Request(3, 9, 1, "day"),
    ]


def test_streamed_is_read_as_people_and_spreadsheets_write_it(read):
    written = {"true": True, "TRUE": True, " Yes": True, "1": True, "": True}
    written |= {"false": False, "FALSE": False, "no": False, "0": False}
    text = HEADER.strip() + ",Streamed\n" + "".join(f"0,9,1,{each}\n" for each in written)
    assert [each.streamed for each in read(text)] == list(written.values())
    line = '{"arrival_s": 0, "input_tokens": 9, "output_tokens": 1, "streamed": %s}\n'
    assert [each.streamed for each in read(line % "false" + line % "true")] == [False, True]


def test_a_name_is_the_same_however_its_accents_are_saved(read):
    text = HEADER.strip() + ",tenant\n0,9,1,cafe\u0301\n1,9,1,café\n"
    assert {each.tenant for each in read(text)} == {"café"}


def test_prefixes_are_shared_within_a_file_only(read):
    line = '{"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [0, %d]}\n'
    first, second = (each.prefix_ids for each in read(line % 1 + line % 2))
    assert first[0] == second[0]
    assert first[1] != second[1]
    assert read(line % 3)[0].prefix_ids[0] != first[0]


def blocks_of_16(arrival="timestamp", **more):
    """Return 200 s of prompts with an id for each 16 tokens, which share their first quarter."""
    rows = [
        {arrival: 2 * n, "input_length": 1024, "output_length": 1, **more}
        | {"hash_ids": [*range(16), *range(100 * n + 16, 100 * n + 64)]}
        for n in range(101)
    ]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    "text", [blocks_of_16(chat_id=1, parent_chat_id=-1), blocks_of_16("arrival_s")], ids=range(2)
)
def test_bailians_trace_counts_seconds_and_blocks_of_16(read, text):
    requests = read(text)
    assert requests[-1].arrival == 200
    assert {(each.tokens_per_id, len(each.prefix_ids)) for each in requests} == {(16, 64)}


def test_mooncakes_headings_with_other_blocks_do_not_give_the_unit(read):
    with pytest.raises(SimulationError, match=r"line 1: timestamp is .* arrival_s or arrival_ms"):
        read(blocks_of_16())


def test_a_column_gives_the_block_size_of_ids_that_cover_part_of_a_prompt(read):
    [request] = read(HEADER.strip() + ",hash_ids,Block size\n0,5000,1,7 8,100\n")
    assert (request.tokens_per_id, len(request.prefix_ids)) == (100, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no requests"),
        (HEADER, "has no requests"),
        ("arrival_s,input_tokens\n0,1\n", "line 1: there is no column for output_tokens"),
        (HEADER.strip() + ",prompt_tokens\n", "line 1: .* are the same column"),
        (HEADER + "0,1,1\n\n1,many,1\n", "line 4: input_tokens is 'many'"),
        (HEADER + "0,1.200,1\n", "line 2: input_tokens is '1.200'"),
        (HEADER.strip() + ",streamed\n0,1,1,no\n0,1,1,maybe\n", "line 3: .* true or false"),
        (HEADER + "0,1\n", "line 2: output_tokens is ''"),
        (HEADER + "0,5,1,1\n", "line 2: has 4 values for 3 columns"),
        (HEADER + "-1,1,1\n", "line 2: .* 0 or above"),
        (HEADER + '0,1,1\n"1,250",1,1\n', "line 3: .* decimals or thousands"),
        (HEADER + '"0,5",1,1\n1.5,1,1\n', "line 3: .* decimal comma"),
        (HEADER + "0,1,1\n1700000000,1,1\n", "line 3: .* check its unit"),
        (MOONCAKE + "0,9,1,\n61.114,9,1,\n", "line 3: timestamp is .* arrival_s or arrival_ms"),
        (MOONCAKE + "1700000000,9,1,\n", "line 2: timestamp is .* arrival_s or arrival_ms"),
        (MOONCAKE + "0,600,1,1 2\n1,5000,1,1 2\n", "line 3: hash_ids is .* column block_size"),
        (MOONCAKE + "0,40,1,1 2\n", "line 2: hash_ids is .* column block_size"),
        (HEADER.strip() + ",block_size\n0,1,1,0\n", "line 2: block_size is '0'"),
        (AZURE + "15,1,1\n", "line 2: .* arrival_s or arrival_ms"),
        (AZURE + "01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1\n", "line 3: .* day or the month"),
        (AZURE + "2024-02-01 10:00Z,1,1\n2024-02-01 10:00,1,1\n", "line 3: .* time zone"),
        (AZURE + "yesterday 09:00,1,1\n", "line 2: .* no date and time"),
        (AZURE + "13/02/2024 10:00,1,1\n02/14/2024 10:00,1,1\n", "line 3: .* layout of the rest"),
        (AZURE + "17:04.0,1,1\n", "line 2: .* no date and time"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n{"time', "line 2: .* JSON"),
    ],
)
def test_a_mistake_names_its_line_and_cause(read, text, message):
    with pytest.raises(SimulationError, match=f"day.csv.*{message}"):
        read(text)


def test_another_encoding_is_named_as_the_cause(read):
    with pytest.raises(SimulationError, match="not UTF-8"):
        read(HEADER + "0,1,1\n", "utf-16")


@pytest.mark.parametrize(
    ("name", "rows", "span", "mean_input", "tenants"),
    [
        ("mooncake_conversation.jsonl", 12_031, 3537, 12_035, 1),
        ("mooncake_synthetic.jsonl", 3993, 1022, 15_325, 1),
        ("azure_conv.csv", 19_366, 3502, 1155, 1),
        ("azure_code.csv", 8819, 3436, 2048, 1),
        ("vtc_arena.csv", 1500, 600, 136, 27),
    ],
)
@pytest.mark.slow
def test_the_public_traces(public_traces, name, rows, span, mean_input, tenants):
    requests = read_trace(public_traces / name)
    assert len(requests) == rows
    assert requests[-1].arrival == pytest.approx(span, abs=1)
    assert sum(each.input_tokens for each in requests) / rows == pytest.approx(mean_input, abs=1)
    assert len({each.tenant for each in requests}) == tenants


@pytest.mark.timeout(60)
def test_a_long_cell_is_refused_at_once(read):
    with pytest.raises(SimulationError, match="no date"):
        read(AZURE + "a:" + " " * 10**5 + "b,9,1\n")
