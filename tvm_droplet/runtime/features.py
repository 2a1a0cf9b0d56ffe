"""Which of LLVM's CPU features a machine must have, for code that was compiled with them.

It must have every one that is not named here. So a feature that we do not know is refused, and
never taken on trust. Each list has x86's features first, and then Arm's.
"""

import functools
from collections.abc import Iterable
from fnmatch import fnmatchcase

# LLVM emits these instructions only where a program names them, which compiled arithmetic never
# does. Virtual machines often hide them. AMX would also need a permission that we never ask for.
_UNUSED = """
    aes amx-* avx512vp2intersect cldemote clflushopt clwb clzero cmpccxadd enqcmd fsgsbase hreset
    invpcid kl lwp movdir64b movdiri mwaitx pclmul pconfig pku prefetchi prfchw ptwrite raoint
    rdpid rdpru rdrnd rdseed rtm serialize sgx sha sha512 shstk sm3 sm4 tsxldtrk uintr usermsr vaes
    vpclmulqdq waitpkg wbnoinvd widekl xsave xsavec xsaveopt xsaves

    CONTEXTIDREL2 am amvs brbe bti ccdp ccidx ccpp chk clrbhb crc crypto dit ecv el2vmsa el3 ete fgt
    fp8 fp8dot2 fp8dot4 fp8fma fpac gcs hcx lor ls64 mec mpam mte nmi nv pan pan-rwv pauth perfmon
    predres prfm-slc-target rand ras rasv2 rme sb sel2 sha2 spe spe-eef specres2 specrestrict ssbs
    sve-aes sve-bitperm sve-sm4 sve2-aes sve2-bitperm sve2-sha3 sve2-sm4 tlb-rmi tracev8.4 trbe
    uaops vh wfxt xs
"""
# Every x86-64 or aarch64 CPU that runs Linux has these.
_BASELINE = "64bit 64bit-mode cmov cx8 fxsr mmx nopl sse sse2 x87 fp-armv8 neon"
# These only choose among the instructions that the other features allow.
_HINTS = """
    allow-light-256-bit branch-hint ermsb false-deps-* fast-* faster-* fsrm idiv?-to-* lea-*
    no-bypass-* pad-short-functions prefer-* sbb-dep-breaking slow-* tuning-* use-* vzeroupper
    lvi-* retpoline* seses

    *fusion addr-lsl-* aggressive-* alternate-* alu-lsl-fast ascend-store-address avoid-ldapur
    balance-fp-ops disable-* enable-select-opt fix-cortex-* force-32bit-jump-tables fuse-* harden-*
    max-interleave-* no-sve-fp-ld1r no-zcz-* outline-atomics predictable-select-expensive reserve-*
    store-pair-suppress strict-align *-aligned-only zcm* zcz*
"""
# Other names, and Arm's versions and cores. LLVM also lists each instruction set that they bring.
_GROUPS = """
    avx10.?-512

    v[89]a v[89].?a v8r a[3-7][0-9]* ampere* apple-* c1-* carmel cortex-* exynos* falkor fujitsu-*
    kryo neoverse* olympus oryon-* saphira thunderx* tsv110
"""
_HARMLESS = " ".join([_UNUSED, _BASELINE, _HINTS, _GROUPS]).split()


def is_unused(feature: str) -> bool:
    """Whether compiled code is the same with this instruction set as without."""
    return _is_among(feature, _UNUSED.split())


def needed_features(features: Iterable[str]) -> list[str]:
    """Those without which the code may crash."""
    return [feature for feature in features if not _is_harmless(feature)]


@functools.cache
def _is_harmless(feature: str) -> bool:
    return _is_among(feature, _HARMLESS)


def _is_among(feature: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(feature, pattern) for pattern in patterns)
