//! Headers that kernels expect and NVRTC lacks, since it has no C library.

use std::ffi::CStr;

use super::nvrtc::{Header, Output, Rejection};

/// The types are spelled as in `<cuda/std/cstdint>`, so that a source may include both.
const STDINT: &CStr = cr"#pragma once
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t, intptr_t, intmax_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t, uintptr_t, uintmax_t;
#ifndef INT8_MAX
#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-2147483647 - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295U
#define INT64_MIN (-9223372036854775807LL - 1)
#define INT64_MAX 9223372036854775807LL
#define UINT64_MAX 18446744073709551615ULL
#define SIZE_MAX UINT64_MAX
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#endif
";
const CSTDINT: &CStr = cr"#pragma once
#include <stdint.h>
namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t;
using ::intptr_t; using ::uintptr_t; using ::intmax_t; using ::uintmax_t;
}
";
/// NVRTC has `size_t` and `ptrdiff_t` built in.
const CSTDDEF: &CStr = c"namespace std { using ::size_t; using ::ptrdiff_t; }\n";

const STAND_INS: [Header; 4] =
    [(c"stdint.h", STDINT), (c"cstdint", CSTDINT), (c"stddef.h", c"\n"), (c"cstddef", CSTDDEF)];

/// Compiles, and again with a stand-in for each header that proves missing. Given from the start,
/// they would hide the program's own. If there is no stand-in, the error says what to do.
pub(super) fn with_stand_ins(
    compile: impl Fn(&[Header]) -> Result<Output, Rejection>,
) -> Result<Output, Rejection> {
    let mut given = Vec::new();
    loop {
        let Rejection { cause, log } = match compile(&given) {
            Ok(output) => return Ok(output),
            Err(rejection) => rejection,
        };
        let Some(name) = missing(&log) else { return Err(Rejection { cause, log }) };
        match STAND_INS.iter().find(|(own, _)| own.to_bytes() == name.as_bytes()) {
            Some(header) if !given.contains(header) => given.push(*header),
            _ => {
                return Err(Rejection {
                    cause: format!("<{name}> is missing; {}", cure(name)),
                    log,
                });
            }
        }
    }
}

fn missing(log: &str) -> Option<&str> {
    log.split_once("open source file \"")?.1.split('"').next()
}

fn cure(header: &str) -> &'static str {
    if header.starts_with("crt/") {
        "install the wheel nvidia-cuda-crt (for CUDA 12, nvidia-cuda-nvcc-cu12), or set \
         SHAPEWISE_NVRTC to a CUDA toolkit"
    } else if ["cuda/", "cub/", "thrust/", "nv/"].iter().any(|folder| header.starts_with(folder)) {
        "install the wheel nvidia-cuda-cccl (for CUDA 12, nvidia-cuda-cccl-cu12), or set \
         SHAPEWISE_NVRTC to a CUDA toolkit"
    } else {
        "give its folder with -I. NVRTC has no C or C++ library: leave out such a header, or use \
         its counterpart in <cuda/std/...>"
    }
}
