//! Attention, or its backward, as one step.

use std::fmt::{self, Display, Formatter};

use bincode::{Decode, Encode};

use crate::Real;

/// The most dims before an attention's rows and columns.
pub const HEAD_DIMS: usize = 4;

/// Which of torch's softmaxes to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Softmax {
    /// A row whose scores are all `-inf` gives NaN.
    Plain,
    /// Such a row gives zeros.
    Safe,
    /// As `Safe`, but the backward goes by each row's rounded logsumexp.
    Flash,
}

/// `output = dropout(softmax(scale * query @ key.T + bias)) @ value`, in `F32` on the CPU. `T` stands for a tensor.
///
/// All have the same leading dims, which count heads. The masks have a row for each query and a column for each
/// key. They, and what is written, have unit column stride. Other strides may be anything, and any size may be zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Attention<T> {
    pub query: T,
    pub key: T,
    pub value: T,
    pub scale: Real,
    pub bias: Option<T>,
    /// Bools. Where one is false the score is the bias alone, and passes no gradient back.
    pub shown: Option<T>,
    /// Each query sees only the keys up to its own position.
    pub causal: bool,
    pub softmax: Softmax,
    /// Dropout's bools, and what the weights that they keep are divided by.
    pub kept: Option<(T, Real)>,
    pub pass: Pass<T>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Pass<T> {
    /// Writes the output.
    Forward(T),
    /// Reads the output's gradient, and writes those of the query, the key and the value. Each is multiplied by its
    /// own number rather than by [`Attention::scale`].
    Backward { upstream: T, gradients: [Option<(T, Real)>; 3] },
}

impl<T> Attention<T> {
    pub fn read(&self) -> impl Iterator<Item = &T> {
        let upstream = if let Pass::Backward { upstream, .. } = &self.pass { Some(upstream) } else { None };
        let masks = self.bias.iter().chain(&self.shown).chain(self.kept.iter().map(|(kept, _)| kept));
        [&self.query, &self.key, &self.value].into_iter().chain(masks).chain(upstream)
    }

    pub fn written(&self) -> Vec<&T> {
        match &self.pass {
            Pass::Forward(output) => vec![output],
            Pass::Backward { gradients, .. } => gradients.iter().flatten().map(|(gradient, _)| gradient).collect(),
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &T> {
        self.read().chain(self.written())
    }

    pub fn map<U>(&self, mut map: impl FnMut(&T) -> U) -> Attention<U> {
        Attention {
            query: map(&self.query),
            key: map(&self.key),
            value: map(&self.value),
            scale: self.scale.clone(),
            bias: self.bias.as_ref().map(&mut map),
            shown: self.shown.as_ref().map(&mut map),
            causal: self.causal,
            softmax: self.softmax,
            kept: self.kept.as_ref().map(|(kept, divisor)| (map(kept), divisor.clone())),
            pass: match &self.pass {
                Pass::Forward(output) => Pass::Forward(map(output)),
                Pass::Backward { upstream, gradients } => Pass::Backward {
                    upstream: map(upstream),
                    gradients: gradients
                        .each_ref()
                        .map(|gradient| gradient.as_ref().map(|(tensor, scale)| (map(tensor), scale.clone()))),
                },
            },
        }
    }
}

impl<T: Display> Display for Attention<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let written: Vec<String> = self.written().iter().map(ToString::to_string).collect();
        write!(f, "{} = ", written.join(", "))?;
        match &self.pass {
            Pass::Forward(_) => write!(f, "attention(")?,
            Pass::Backward { upstream, .. } => write!(f, "attention_backward({upstream}, ")?,
        }
        write!(f, "{}, {}, {}", self.query, self.key, self.value)?;
        let kept = self.kept.as_ref().map(|(kept, _)| kept);
        for (name, mask) in [("bias", self.bias.as_ref()), ("shown", self.shown.as_ref()), ("kept", kept)] {
            mask.iter().try_for_each(|mask| write!(f, ", {name} {mask}"))?;
        }
        write!(f, "{})", if self.causal { ", causal" } else { "" })
    }
}
