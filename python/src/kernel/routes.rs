//! Finds the variant for a Triton launch that is like an earlier one, without running any Python.
//!
//! `_signature.py` says what a launch's signature is, at a cost of many microseconds. Here a launch
//! is reduced to a few words, its look. Launches with the same look have the same signature, so
//! Python is asked only once for each look and variant.

use std::collections::HashMap;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString, PyTuple};
use shapewise::kernel;

use super::specializer::{Assumptions, Specializer};
use crate::raise;

const ALIGNMENT: u64 = 16;

/// As `_internals.Parameter`.
#[derive(FromPyObject)]
struct Parameter {
    name: Py<PyAny>,
    default: Py<PyAny>,
    is_constexpr: bool,
    is_free: bool,
}

/// What one value contributes to a look.
#[derive(PartialEq, Eq, Hash)]
enum Word {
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

struct Route {
    specializer: Py<Specializer>,
    variants: Vec<(kernel::Assumptions, Py<PyAny>)>,
}

/// The variants of one kernel, by the looks of the launches that took them.
#[pyclass(module = "shapewise._native", frozen)]
pub(crate) struct Routes {
    parameters: Vec<Parameter>,
    /// Takes a value and its parameter's position, or `None` for an option.
    describe: Py<PyAny>,
    /// Stands for a parameter with no default.
    empty: Py<PyAny>,
    positions: Py<PyDict>,
    numbers: Py<PyDict>,
    routes: Mutex<HashMap<Vec<Word>, Route>>,
}

#[pymethods]
impl Routes {
    #[new]
    fn new(
        py: Python<'_>,
        parameters: Vec<Parameter>,
        describe: Py<PyAny>,
        empty: Py<PyAny>,
    ) -> PyResult<Self> {
        let (positions, numbers) = (PyDict::new(py).unbind(), PyDict::new(py).unbind());
        for (position, parameter) in parameters.iter().enumerate() {
            positions.bind(py).set_item(&parameter.name, position)?;
        }
        Ok(Self { parameters, describe, empty, positions, numbers, routes: Mutex::default() })
    }

    /// The variant and the shape of this launch, if its variant was added for the same look.
    fn find(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
    ) -> PyResult<Option<(Py<PyAny>, Vec<i64>)>> {
        let Some((look, shape)) = self.look(args, kwargs)? else { return Ok(None) };
        let routes = self.routes.lock();
        let Some(route) = routes.get(&look) else { return Ok(None) };
        let selected = route.specializer.get().0.select(&shape).map_err(raise)?;
        let found = route.variants.iter().find(|(assumptions, _)| *assumptions == selected);
        Ok(found.map(|(_, variant)| (variant.clone_ref(args.py()), shape)))
    }

    /// Gives `variant` to launches that look like this one, when `specializer` selects it.
    fn add(
        &self,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
        specializer: Py<Specializer>,
        assumptions: &Assumptions,
        variant: Py<PyAny>,
    ) -> PyResult<()> {
        if let Some((look, _)) = self.look(args, kwargs)? {
            let mut routes = self.routes.lock();
            let route = routes.entry(look).or_insert(Route { specializer, variants: Vec::new() });
            if route.variants.iter().all(|(known, _)| *known != assumptions.0) {
                route.variants.push((assumptions.0.clone(), variant));
            }
        }
        Ok(())
    }
}

impl Routes {
    /// The look and the shape, or `None` if the arguments do not fit the parameters.
    fn look<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Option<(Vec<Word>, Vec<i64>)>> {
        let (py, count) = (args.py(), self.parameters.len());
        if args.len() > count {
            return Ok(None);
        }
        let mut values = Vec::with_capacity(count);
        values.extend(args);
        values.extend(self.parameters[args.len()..].iter().map(|it| it.default.bind(py).clone()));
        let mut look = Vec::with_capacity(count + 2 * kwargs.len());
        for (name, value) in kwargs {
            match self
                .positions
                .bind(py)
                .get_item(&name)?
                .map(|at| at.extract::<usize>())
                .transpose()?
            {
                Some(position) if position < args.len() => return Ok(None),
                Some(position) => values[position] = value,
                None => look.extend([self.constant(&name, None)?, self.constant(&value, None)?]),
            }
        }
        let mut shape = Vec::with_capacity(count);
        for (position, (parameter, value)) in self.parameters.iter().zip(&values).enumerate() {
            look.push(match integer(value) {
                _ if value.is(&self.empty) => return Ok(None),
                _ if parameter.is_constexpr => self.constant(value, Some(position))?,
                Some(size) if parameter.is_free => {
                    shape.push(size);
                    Word::Shape
                }
                Some(number) => Word::Integer {
                    is_one: number == 1,
                    is_aligned: number.unsigned_abs().is_multiple_of(ALIGNMENT),
                    is_narrow: i32::try_from(number).is_ok(),
                },
                None => self.argument(value, position)?,
            });
        }
        Ok(Some((look, shape)))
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
        let Some(data_ptr) = value.getattr_opt(intern!(py, "data_ptr"))? else {
            return self.described(value, Some(position));
        };
        let is_aligned = data_ptr.call0()?.extract::<u64>()?.is_multiple_of(ALIGNMENT);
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
    value.cast_exact::<PyInt>().ok()?.extract().ok()
}
