"""Compilation of capture filters to classic BPF programs."""

import struct

lazy from scapy.arch.common import compile_filter, free_filter
lazy from scapy.error import Scapy_Exception

from cisa.errors import CisaError

SNAP_LENGTH = 256  # bytes captured per packet: enough for a tunnel's outer and inner headers

_INSTRUCTION = struct.Struct("HBBI")  # opcode, jump if true, jump if false, operand
_UINT32_MASK = 0xFFFFFFFF  # scapy gives operands as signed numbers
_RETURN_OPCODE = 0x06  # Its operand is the number of packet bytes to capture.


def compile_program(expression: str | None, link_type: int) -> bytes:
    """Compile a pcap-filter(7) `expression` to a program that captures `SNAP_LENGTH` bytes of each match.

    An empty `expression` matches every packet.
    """
    if not expression:
        return _INSTRUCTION.pack(_RETURN_OPCODE, 0, 0, SNAP_LENGTH)
    try:
        compiled = compile_filter(expression, linktype=link_type)
    except ImportError:
        raise CisaError("a capture filter needs libpcap (on Debian: apt install libpcap0.8)") from None
    except Scapy_Exception as error:
        raise CisaError(f"bad capture filter: {error} (expression {expression!r})") from None
    program = bytearray()
    for instruction in compiled.bf_insns[: compiled.bf_len]:
        accepts_packet = instruction.code == _RETURN_OPCODE and instruction.k
        operand = SNAP_LENGTH if accepts_packet else instruction.k & _UINT32_MASK
        program += _INSTRUCTION.pack(instruction.code, instruction.jt, instruction.jf, operand)
    free_filter(compiled)
    return bytes(program)
