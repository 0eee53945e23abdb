from typing import Any

from fuselt.lt._descriptors import Algorithm, MatmulDescriptor, MatmulPreference, MatrixLayout

class Handle:
    def heuristics(
        self,
        descriptor: MatmulDescriptor,
        a_layout: MatrixLayout,
        b_layout: MatrixLayout,
        c_layout: MatrixLayout,
        d_layout: MatrixLayout,
        preference: MatmulPreference,
        count: int = 8,
    ) -> list[Algorithm]: ...
    def check(
        self,
        descriptor: MatmulDescriptor,
        a_layout: MatrixLayout,
        b_layout: MatrixLayout,
        c_layout: MatrixLayout,
        d_layout: MatrixLayout,
        algorithm: Algorithm,
    ) -> Algorithm: ...
    def matmul(
        self,
        descriptor: MatmulDescriptor,
        alpha: Any,
        a: Any,
        a_layout: MatrixLayout,
        b: Any,
        b_layout: MatrixLayout,
        beta: Any,
        c: Any,
        c_layout: MatrixLayout,
        d: Any,
        d_layout: MatrixLayout,
        algorithm: Algorithm | None = None,
        *,
        workspace: Any = None,
        workspace_bytes: int | None = None,
        stream: Any = None,
    ) -> None: ...
