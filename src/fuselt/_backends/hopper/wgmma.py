"""The wgmma instruction as a CUDA function. It names every accumulator, so it is generated."""

from fuselt._dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, HALVES, INT8, DType

_PTX_TYPES = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "tf32",
    INT8: "s8",
    E4M3: "e4m3",
    E5M2: "e5m2",
}


def wgmma_source(
    a: DType, b: DType, columns: int, *, a_is_k_major: bool, b_is_k_major: bool
) -> str:
    """Return `wgmma(sums, a, b, accumulates)`, for 64 rows and 32 bytes of K."""
    count, (sums, constraint) = columns // 2, ("s32", "r") if a == INT8 else ("f32", "f")
    form = f"m64n{columns}k{32 // a.itemsize}.{sums}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
    registers = ", ".join(f"%{i}" for i in range(count))
    constraints = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    signs = "" if a == INT8 else ", 1, 1"
    transposes = f", {int(not a_is_k_major)}, {int(not b_is_k_major)}" if a in HALVES else ""
    return f"""
__forceinline__ void wgmma(Accumulator (&sums)[{count}], u64 a, u64 b, int accumulates) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
    "wgmma.mma_async.sync.aligned.{form} "
    "{{{registers}}}, %{count}, %{count + 1}, p{signs}{transposes};}}"
    : {constraints} : "l"(a), "l"(b), "r"(accumulates));
}}"""
