//! Reduces a Triton launch to its shape and a few words, its look, without running any Python.
//!
//! `_signature.py` says what a launch's signature is, at a cost of many microseconds. Launches with
//! the same look have the same signature, so it is asked only about a look that is new.

use pyo3::exceptions::PyAttributeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyTuple};
use smallvec::SmallVec;

const ALIGNMENT: u64 = 16;

pub(super) type Look = SmallVec<[Word; 24]>;
pub(super) type Shape = SmallVec<[i64; 16]>;

/// As `_internals.Parameter`.
#[derive(FromPyObject)]
pub(super) struct Parameter {
    name: Py<PyAny>,
    default: Py<PyAny>,
    is_constexpr: bool,
    is_free: bool,
}

/// What one value contributes to a look.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Word {
    Shape,
    Integer {
        is_one: bool,
        is_aligned: bool,
        is_narrow: bool,
    },
    Float,
    Bool,
    Pointer {
        element: usize,
        is_aligned: bool,
    },
    ConstantInteger(i64),
    ConstantBool(bool),
    /// A string or `None`, by its number.
    Constant(usize),
    /// Any other value, by the number of its description.
    Described(usize),
}

/// Reads the launches of one kernel.
pub(super) struct Reader {
    parameters: Vec<Parameter>,
    /// Takes a value and its parameter's position, or `None` for an option.
    describe: Py<PyAny>,
    /// Stands for a parameter with no default.
    empty: Py<PyAny>,
    positions: Py<PyDict>,
    numbers: Py<PyDict>,
}

impl Reader {
    pub(super) fn new(
        py: Python<'_>,
        parameters: Vec<Parameter>,
        describe: Py<PyAny>,
    ) -> PyResult<Self> {
        let positions = PyDict::new(py);
        for (position, parameter) in parameters.iter().enumerate() {
            positions.set_item(&parameter.name, position)?;
        }
        let empty = py.import("inspect")?.getattr("Parameter")?.getattr("empty")?.unbind();
        let (positions, numbers) = (positions.unbind(), PyDict::new(py).unbind());
        Ok(Self { parameters, describe, empty, positions, numbers })
    }

    /// Fills `look` and `shape`, and says whether the arguments fit the parameters.
    pub(super) fn read<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        look: &mut Look,
        shape: &mut Shape,
    ) -> PyResult<bool> {
        let (py, given) = (args.py(), args.len());
        let Some(rest) = self.parameters.get(given..) else { return Ok(false) };
        let mut named: SmallVec<[_; 24]> =
            rest.iter().map(|it| it.default.bind(py).clone()).collect();
        for (name, value) in kwargs {
            match self.positions.bind(py).get_item(&name)? {
                Some(position) => match position.extract::<usize>()?.checked_sub(given) {
                    Some(place) => named[place] = value,
                    None => return Ok(false),
                },
                None => look.extend([self.constant(&name, None)?, self.constant(&value, None)?]),
            }
        }
        let values = args.iter_borrowed().chain(named.iter().map(Bound::as_borrowed));
        for (position, (parameter, value)) in self.parameters.iter().zip(values).enumerate() {
            if value.is(&self.empty) {
                return Ok(false);
            } else if parameter.is_constexpr {
                look.push(self.constant(&value, Some(position))?);
                continue;
            }
            look.push(match integer(&value) {
                Some(size) if parameter.is_free => {
                    shape.push(size);
                    Word::Shape
                }
                Some(number) => Word::Integer {
                    is_one: number == 1,
                    is_aligned: number.unsigned_abs().is_multiple_of(ALIGNMENT),
                    is_narrow: i32::try_from(number).is_ok(),
                },
                None => self.argument(&value, position)?,
            });
        }
        Ok(true)
    }

    fn argument(&self, value: &Bound<'_, PyAny>, position: usize) -> PyResult<Word> {
        let py = value.py();
        if value.is_exact_instance_of::<PyFloat>() {
            return Ok(Word::Float);
        } else if value.is_exact_instance_of::<PyBool>() {
            return Ok(Word::Bool);
        } else if value.is_none() {
            return self.constant(value, Some(position));
        }
        // Asking first whether it has the method would make one, which costs as much as the call.
        let address = match value.call_method0(intern!(py, "data_ptr")) {
            Err(error) if error.is_instance_of::<PyAttributeError>(py) => {
                return self.described(value, Some(position));
            }
            address => address?.extract::<i64>()?,
        };
        let is_aligned = address.unsigned_abs().is_multiple_of(ALIGNMENT);
        Ok(Word::Pointer {
            element: self.number(&value.getattr(intern!(py, "dtype"))?)?,
            is_aligned,
        })
    }

    fn constant(&self, value: &Bound<'_, PyAny>, position: Option<usize>) -> PyResult<Word> {
        if let Some(number) = integer(value) {
            Ok(Word::ConstantInteger(number))
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            Ok(Word::ConstantBool(flag.is_true()))
        } else if value.is_none() || value.is_exact_instance_of::<PyString>() {
            self.number(value).map(Word::Constant)
        } else {
            self.described(value, position)
        }
    }

    fn described(&self, value: &Bound<'_, PyAny>, position: Option<usize>) -> PyResult<Word> {
        self.number(&self.describe.bind(value.py()).call1((value, position))?).map(Word::Described)
    }

    /// Equal values get the same number, and no others do: it is the address of the first of them.
    fn number(&self, value: &Bound<'_, PyAny>) -> PyResult<usize> {
        let numbers = self.numbers.bind(value.py());
        let first = match numbers.get_item(value)? {
            Some(first) => first,
            None => numbers.call_method1("setdefault", (value, value))?,
        };
        Ok(first.as_ptr() as usize)
    }
}

fn integer(value: &Bound<'_, PyAny>) -> Option<i64> {
    value.is_exact_instance_of::<PyInt>().then(|| value.extract().ok())?
}
