//! What each instruction does.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PySet, PySlice, PyString, PyTuple};
use stoker_cpython::instr::{BinaryOp, Conversion, Instr, Test};
use stoker_ir::guard::Access;

use super::generator::Resumed;
use super::{Exit, Frame};
use crate::known::has_type;
use crate::tracer::{Args, Note, Tracer};
use crate::{Obj, breaks};

impl<'py> Tracer<'_, 'py> {
    /// Runs one instruction. If it fails or leaves the frame, `frame.at` stays on it.
    pub(super) fn step(&self, frame: &mut Frame<'py>, instr: Instr) -> PyResult<Option<Exit<'py>>> {
        let code = frame.code.clone();
        let name = |index: u32| code.names[index as usize].as_str();
        let mut next = frame.at + 1;
        let pushed = match instr {
            Instr::Nop => None,
            Instr::Pop => match frame.pop_nullable() {
                // A loop that is left early closes its generator there, and a plan would hold on to it until its end.
                Some(dropped) if has_type(&dropped, &self.known.generator) => {
                    self.type_of(&dropped)?;
                    return Err(self.unsupported(breaks::SIDE_EFFECT, "a generator is dropped, which may close it"));
                }
                _ => None,
            },
            Instr::PushNull => {
                frame.stack.push(None);
                None
            }
            Instr::Copy(depth) => Some(frame.peek(depth)),
            Instr::Swap(depth) => {
                let length = frame.stack.len();
                frame.stack.swap(length - 1, length - depth as usize);
                None
            }
            Instr::LoadConst(index) => Some(self.constant(frame, index)),
            Instr::LoadSmallInt(value) => Some(PyInt::new(self.py, value).into_any()),
            Instr::LoadBuiltin(name) => Some(self.known.builtin(name)?),

            Instr::LoadLocal(slot) => Some(self.local(frame, slot)?),
            Instr::TakeLocal(slot) => {
                let value = frame.locals[slot as usize].take();
                frame.stack.push(value);
                None
            }
            Instr::StoreLocal(slot) => {
                frame.locals[slot as usize] = frame.pop_nullable();
                None
            }
            Instr::DeleteLocal(slot) => {
                frame.locals[slot as usize].take().ok_or_else(|| self.unbound(frame, slot)).map(|_| None)?
            }
            Instr::MakeCell(slot) => {
                let initial = PyTuple::new(self.py, frame.locals[slot as usize].take())?;
                frame.locals[slot as usize] = Some(self.known.cell.call1(initial)?);
                None
            }
            Instr::CopyFreeVars(count) => {
                let closure = self.field(&frame.function, "__closure__")?.cast_into::<PyTuple>()?;
                let first = frame.locals.len() - count as usize;
                frame.locals.splice(first.., closure.iter().map(Some));
                None
            }
            Instr::LoadCell(slot) => {
                Some(self.cell_get(&self.local(frame, slot)?)?.ok_or_else(|| self.unbound(frame, slot))?)
            }
            Instr::StoreCell(slot) => self.cell_write(&self.local(frame, slot)?, Some(&frame.pop())).map(|()| None)?,
            Instr::DeleteCell(slot) => {
                let cell = self.local(frame, slot)?;
                self.cell_get(&cell)?.ok_or_else(|| self.unbound(frame, slot))?;
                self.cell_write(&cell, None).map(|()| None)?
            }
            Instr::LoadGlobal(index) => Some(self.load_global(frame, name(index))?),
            Instr::StoreGlobal(index) => {
                let value = frame.pop();
                self.write_global(frame, name(index), Some(&value)).map(|()| None)?
            }
            Instr::DeleteGlobal(index) => self.write_global(frame, name(index), None).map(|()| None)?,

            Instr::LoadAttr(index) => Some(self.get_attr(&frame.pop(), name(index))?),
            Instr::LoadMethod(index) => {
                let method = self.get_attr(&frame.pop(), name(index))?;
                frame.stack.push(None);
                Some(method)
            }
            Instr::StoreAttr(index) => self.set_attr(&frame.pop(), name(index), Some(&frame.pop())).map(|()| None)?,
            Instr::DeleteAttr(index) => self.set_attr(&frame.pop(), name(index), None).map(|()| None)?,
            Instr::GetItem => {
                let (key, container) = (frame.pop(), frame.pop());
                Some(self.get_item(&container, &key)?)
            }
            Instr::SetItem => {
                let (key, container, value) = (frame.pop(), frame.pop(), frame.pop());
                self.set_item(&container, &key, Some(&value)).map(|()| None)?
            }
            Instr::DeleteItem => {
                let (key, container) = (frame.pop(), frame.pop());
                self.set_item(&container, &key, None).map(|()| None)?
            }

            Instr::Unary(op) => Some(self.unary(op, &frame.pop())?),
            Instr::Binary { op, in_place } => {
                let (right, left) = (frame.pop(), frame.pop());
                let result = self.binary(op, in_place, &left, &right)?;
                let is_local = matches!(code.decoded.instrs[next as usize].instr, Instr::StoreLocal(_));
                let is_number = |value: &Obj<'py>| {
                    value.is_exact_instance_of::<PyInt>()
                        || value.is_exact_instance_of::<PyFloat>()
                        || self.is_symbolic_number(value)
                };
                if in_place && !is_local && matches!(op, BinaryOp::Add | BinaryOp::Subtract) {
                    let is_sum = is_number(&left) && is_number(&result);
                    self.effects.journal.borrow_mut().shared.latest_sum = is_sum.then(|| result.clone());
                }
                Some(result)
            }
            Instr::Compare(op) => {
                let (right, left) = (frame.pop(), frame.pop());
                Some(self.compare(op, &left, &right)?)
            }
            Instr::Is { negated } => Some(self.boolean(self.is_same(&frame.pop(), &frame.pop())? != negated)),
            Instr::Contains { negated } => Some(self.boolean(self.contains(&frame.pop(), &frame.pop())? != negated)),

            Instr::BuildTuple(count) => Some(self.tuple(&frame.pop_many(count))?),
            Instr::BuildList(count) => Some(self.list(&frame.pop_many(count))?),
            Instr::BuildSet(count) => {
                let keys = frame.pop_many(count).iter().map(|item| self.key(item)).collect::<PyResult<Vec<_>>>()?;
                Some(PySet::new(self.py, keys)?.into_any())
            }
            Instr::BuildDict(count) => {
                let items = frame.pop_many(2 * count);
                Some(self.build_dict(items.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())))?)
            }
            Instr::BuildDictFromKeys(count) => {
                let keys = frame.pop().cast_into::<PyTuple>()?;
                Some(self.build_dict(keys.iter().zip(frame.pop_many(count)))?)
            }
            Instr::BuildString(count) => {
                Some(self.text("").call_method1("join", (self.plain(&self.list(&frame.pop_many(count))?)?,))?)
            }
            Instr::BuildSlice(count) => {
                Some(self.py.get_type::<PySlice>().call1(PyTuple::new(self.py, frame.pop_many(count))?)?)
            }
            Instr::ListAppend(depth) => {
                let item = frame.pop();
                self.append(&frame.peek(depth), &item).map(|()| None)?
            }
            Instr::ListExtend(depth) => self.add_to_display(frame, depth, 1, "extend")?,
            Instr::SetAdd(depth) => self.add_to_display(frame, depth, 1, "add")?,
            Instr::SetUpdate(depth) => self.add_to_display(frame, depth, 1, "update")?,
            Instr::DictAdd(depth) => self.add_to_display(frame, depth, 2, "__setitem__")?,
            Instr::DictUpdate { depth, unique } => {
                let other = frame.pop();
                self.merge_mapping(&frame.peek(depth), &other, unique).map(|()| None)?
            }
            Instr::ListToTuple => Some(self.contents(&frame.pop())?.cast::<PyList>()?.to_tuple().into_any()),
            Instr::Unpack(count) => {
                let items = self.unpack(&frame.pop(), count as usize, None)?;
                frame.stack.extend(items.into_iter().rev().map(Some));
                None
            }
            Instr::UnpackStar { before, after } => {
                let items = self.unpack(&frame.pop(), before as usize, Some(after as usize))?;
                frame.stack.extend(items.into_iter().rev().map(Some));
                None
            }
            Instr::Format { conversion, has_spec } => {
                let spec = if has_spec { frame.pop() } else { self.text("") };
                let value = self.convert(conversion, frame.pop())?;
                let text = self.call_special(&value, "__format__", Args::of(&[&spec]))?;
                match text.is_instance_of::<PyString>() {
                    true => Some(text),
                    false => Some(self.call_model("returned", &[&text, self.py.get_type::<PyString>().as_any()])?),
                }
            }

            Instr::Jump(target) => {
                next = target;
                None
            }
            Instr::JumpIf(test, target) => {
                let value = frame.pop();
                let holds = match test {
                    Test::True => self.branch(frame, &value, target, next)?,
                    Test::False => !self.branch(frame, &value, next, target)?,
                    Test::None => value.is_none(),
                    Test::NotNone => !value.is_none(),
                };
                next = if holds { target } else { next };
                None
            }
            Instr::JumpIfOrPop(truth, target) => {
                let value = frame.pop();
                let jumps = self.truth(&value)? == truth;
                next = if jumps { target } else { next };
                jumps.then_some(value)
            }
            Instr::GetIter => Some(self.iter(&frame.pop())?),
            Instr::ForIter(end) => {
                let iterator = frame.peek(1);
                if frame.resumable && self.was_left_by_a_break(&iterator) {
                    return Err(self.unsupported(breaks::LOOP_TURN, "the next turn"));
                }
                let item = self.next(&iterator)?;
                if item.is_none() {
                    frame.pop();
                    next = end;
                }
                item
            }

            Instr::Call { args, keywords } => {
                let mut positional = frame.pop_many(args);
                let names: Vec<String> =
                    keywords.map(|index| code.constants[index as usize].extract()).transpose()?.unwrap_or_default();
                let values = positional.split_off(positional.len() - names.len());
                Some(self.call_from(frame, Args { positional, keywords: names.into_iter().zip(values).collect() })?)
            }
            Instr::CallUnpacked { has_keywords } => {
                let mapping = if has_keywords { frame.pop_nullable() } else { None };
                let args = self.unpacked_args(&frame.pop(), mapping.as_ref())?;
                Some(self.call_from(frame, args)?)
            }
            Instr::MakeFunction(parts) => Some(self.make_function(frame, parts)?),

            Instr::Return => return Ok(Some(Exit::Return(frame.pop()))),
            Instr::ReturnGenerator => return Ok(Some(Exit::Generator)),
            Instr::Yield => return Ok(Some(Exit::Yield(frame.pop()))),
            Instr::Send(end) => {
                let value = frame.pop();
                Some(match self.send(&frame.peek(1), value)? {
                    Resumed::Yielded(value) => value,
                    Resumed::Returned(value) => {
                        frame.pop();
                        next = end;
                        value
                    }
                })
            }

            Instr::Raise(operands) => return Err(self.raise(&frame.pop_many(operands))?),
            Instr::Reraise => return Err(PyErr::from_value(frame.pop())),
            Instr::PushHandled => {
                let exception = frame.pop();
                frame.push(self.start_handling(&exception));
                Some(exception)
            }
            Instr::PopHandled => {
                self.stack.handling.replace(Some(frame.pop()).filter(|previous| !previous.is_none())).and(None)
            }
            Instr::ExceptionMatches => {
                let classes = frame.pop();
                Some(self.boolean(self.exception_matches(&frame.peek(1), &classes)?))
            }
            Instr::EnterWith => {
                let manager = frame.pop();
                let (Some(enter), Some(exit)) =
                    (self.special(&manager, "__enter__")?, self.special(&manager, "__exit__")?)
                else {
                    return Err(self.raises(format!("TypeError: {} is no context manager", self.class_name(&manager))));
                };
                let entered = self.call(&enter, Args::default())?;
                frame.push(exit);
                Some(entered)
            }
            Instr::ExitWithException => {
                let exception = frame.peek(1);
                let (class, traceback) = (self.type_of(&exception)?, self.traceback_of(&exception)?);
                Some(self.call(&frame.peek(4), Args::of(&[&class, &exception, &traceback]))?)
            }

            Instr::Import(index) => {
                let (wanted, level) = (frame.pop(), frame.pop().extract()?);
                Some(self.import_name(frame, name(index), level, &wanted)?)
            }
            Instr::ImportFrom(index) => Some(self.import_from(&frame.peek(1), name(index))?),
            Instr::GetLen => Some(self.len(&frame.peek(1))?),
            Instr::MatchMapping => Some(self.boolean(self.matches_as_mapping(&frame.peek(1))?)),
            Instr::MatchSequence => Some(self.boolean(self.matches_as_sequence(&frame.peek(1))?)),
            Instr::MatchKeys => Some(self.call_model("match_keys", &[&frame.peek(2), &frame.peek(1)])?),
            Instr::MatchClass(count) => {
                let (names, class, subject) = (frame.pop(), frame.pop(), frame.pop());
                Some(self.call_model("match_class", &[&subject, &class, &self.int(count as usize), &names])?)
            }
            Instr::Other(opcode) => return Err(self.unsupported(breaks::BYTECODE, opcode)),
        };
        frame.stack.extend(pushed.map(Some));
        frame.at = next;
        Ok(None)
    }

    fn local(&self, frame: &Frame<'py>, slot: u32) -> PyResult<Obj<'py>> {
        let value = frame.locals[slot as usize].clone().ok_or_else(|| self.unbound(frame, slot))?;
        self.refuse_unmade_class(&value).map(|()| value)
    }

    fn constant(&self, frame: &Frame<'py>, index: u32) -> Obj<'py> {
        let constant = frame.code.constants[index as usize].clone();
        if has_type(&constant, &self.known.code) {
            self.add_note(&constant, Note::ConstantOf(frame.function.clone(), index));
        }
        constant
    }

    pub(super) fn build_dict(&self, pairs: impl Iterator<Item = (Obj<'py>, Obj<'py>)>) -> PyResult<Obj<'py>> {
        let dict = PyDict::new(self.py);
        for (key, value) in pairs {
            dict.set_item(self.key(&key)?, value)?;
        }
        Ok(dict.into_any())
    }

    fn add_to_display(
        &self,
        frame: &mut Frame<'py>,
        depth: u32,
        operands: u32,
        method: &str,
    ) -> PyResult<Option<Obj<'py>>> {
        let positional = frame.pop_many(operands);
        self.call_special(&frame.peek(depth), method, Args { positional, keywords: Vec::new() }).map(|_| None)
    }

    fn convert(&self, conversion: Conversion, value: Obj<'py>) -> PyResult<Obj<'py>> {
        let function = match conversion {
            Conversion::None => return Ok(value),
            Conversion::Str => "str",
            Conversion::Repr => "repr",
            Conversion::Ascii => "ascii",
        };
        self.call(&self.known.builtin(function)?, Args::of(&[&value]))
    }

    /// Whether a loop's iterator was handed to this trace in mid-course. Following it would make a plan that
    /// holds only for the turns that happen to be left.
    fn was_left_by_a_break(&self, iterator: &Obj<'py>) -> bool {
        let is_input =
            |path: stoker_ir::guard::Path| matches!(self.reads.borrow().guards.paths[path.index()], Access::Input(_));
        matches!(self.request.entry, stoker_ir::plan::Entry::Resume { .. })
            && self.outside(iterator).is_some_and(is_input)
    }
}
