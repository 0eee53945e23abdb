"""The wgmma instruction as a CUDA function. It names every accumulator, so it is generated."""

from fuselt._dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_PTX_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32"}


def wgmma_source(dtype: DType, columns: int, *, a_is_k_major: bool, b_is_k_major: bool) -> str:
    """Return `wgmma(sums, a, b, accumulates)`, for 64 rows and 32 bytes of K."""
    count, kind = columns // 2, _PTX_TYPES[dtype]
    shape = f"m64n{columns}k{32 // dtype.itemsize}"
    registers = ", ".join(f"%{i}" for i in range(count))
    constraints = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    transposes = "" if kind == "tf32" else f", {int(not a_is_k_major)}, {int(not b_is_k_major)}"
    return f"""
__forceinline__ void wgmma(float (&sums)[{count}], u64 a, u64 b, int accumulates) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
    "wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} "
    "{{{registers}}}, %{count}, %{count + 1}, p, 1, 1{transposes};}}"
    : {constraints} : "l"(a), "l"(b), "r"(accumulates));
}}"""
