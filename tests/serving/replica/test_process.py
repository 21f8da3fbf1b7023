"""An engine's ports. `test_actor.py` covers its process, through the actor."""

import socket

from serving.replica.process import BLOCK_SIZE, SIDE_CHANNELS, PortBlock


def test_a_block_of_ports_is_not_given_twice_even_before_it_is_bound():
    first = PortBlock()
    assert PortBlock(preferred=first.base).base != first.base


def test_a_block_with_a_port_in_use_is_passed_over():
    base = PortBlock().base  # and released at once
    assert PortBlock(preferred=base).base == base
    with socket.create_server(("127.0.0.1", base + BLOCK_SIZE - 1)):
        assert PortBlock(preferred=base).base != base


def test_a_restarted_engine_gets_its_block_back_past_closed_connections():
    base = PortBlock().base
    with socket.create_server(("127.0.0.1", base)) as server:
        client = socket.create_connection(("127.0.0.1", base))
        server.accept()[0].close()  # the side that closes first lingers in TIME_WAIT
        client.close()
    assert PortBlock(preferred=base).base == base


def test_the_side_channel_comes_back_to_the_same_port_and_is_never_shared():
    def side_channel(block):
        return block.placeholders(0)["side_channel_port"]

    first, second = PortBlock(), PortBlock()
    assert side_channel(first) == side_channel(first) != side_channel(second)
    # Engines of other tests hold some of the lowest.
    assert {side_channel(PortBlock()) for _ in range(10)} <= set(SIDE_CHANNELS[:40])
