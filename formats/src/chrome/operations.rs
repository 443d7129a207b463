//! The group, number and size of a collective. Kineto puts them on the kernel, or only on the
//! `record_param_comms` operator that launched it.

use foldhash::HashMap;
use gputrace_schema::{CollectiveRow, classify, rank_list};

use crate::Facts;
use crate::json::Node;
use crate::recording::cut;

const MAX_ANNOUNCED: usize = 500_000;

#[derive(Clone)]
pub struct Operation {
    op: String,
    comm: Option<String>,
    seq: Option<i64>,
    peer: Option<i32>,
    bytes: Option<i64>,
    dtype: Option<String>,
}

impl Operation {
    fn of(args: Node<'_>, facts: &mut Facts) -> Option<Self> {
        let op: String = classify::operation(cut(&args.get("Collective name").text()?)).into();
        let comm = args.get("Process Group Name").text().map(|comm| String::from(cut(&comm)));
        let comm = comm.filter(|comm| !comm.is_empty() && op != "wait");
        let index: Option<usize> = match op.as_str() {
            "send" => args.get("Dst Rank").int(),
            "recv" => args.get("Src Rank").int(),
            _ => None,
        };
        let peer = comm.as_ref().and_then(|comm| {
            let group = facts.groups.entry(comm.clone()).or_default();
            if group.members.is_none() {
                group.describe(
                    args.get("Process Group Description").text().as_deref(),
                    args.get("Group size").int(),
                );
                group.list_members(&String::from_utf8_lossy(args.get("Process Group Ranks").raw()));
                if group.members.is_none() {
                    group.members = by_stride(args, &mut facts.strided_members);
                }
            }
            // PyTorch gives the peer's rank in the job, and other writers its index in the group.
            let (index, is_pytorchs) =
                (index?, args.get("In split size").or(args.get("Process Group Description")).exists());
            let is_member = |members: &Vec<i32>| index >= members.len() && members.contains(&(index as i32));
            match is_pytorchs || group.members.as_ref().is_some_and(is_member) {
                true => index.try_into().ok(),
                false => group.rank_of(index, facts.world_size),
            }
        });
        let spelling = args.get("dtype").text();
        let element = spelling.as_deref().and_then(classify::element_type);
        let count = args.get("In msg nelems").int::<i64>().max(args.get("Out msg nelems").int());
        Some(Self {
            // Sends and receives are counted apart, over all peers, so their numbers pair nothing.
            seq: args.get("Seq").int().filter(|&seq| seq >= 0 && !matches!(op.as_str(), "send" | "recv")),
            op,
            comm,
            peer,
            bytes: count.zip(element).and_then(|(count, (_, size))| count.checked_mul(size)),
            dtype: element.map(|(name, _)| name).or(spelling.as_deref().map(cut)).map(Into::into),
        })
    }

    pub fn row(&self) -> CollectiveRow<'_> {
        let (Self { seq, peer, bytes, .. }, comm, dtype) =
            (self, self.comm.as_deref(), self.dtype.as_deref());
        CollectiveRow {
            op: &self.op,
            comm,
            seq: *seq,
            peer: *peer,
            bytes: *bytes,
            dtype,
            ..CollectiveRow::default()
        }
    }
}

/// Kineto shortens a list of over 30 members, and then only these tell the rest.
fn by_stride(args: Node<'_>, so_far: &mut usize) -> Option<Vec<i32>> {
    let [first, stride, size] =
        ["Global rank start", "Global rank stride", "Group size"].map(|key| args.get(key).int::<i32>());
    let (first, stride) = (first.filter(|&first| first >= 0)?, stride.filter(|&stride| stride > 0)?);
    let size = size.filter(|&size| size > 0 && *so_far + (size as usize) < rank_list::MAX_RANKS)?;
    *so_far += size as usize;
    (0..size).map(|index| first.checked_add(index.checked_mul(stride)?)).collect()
}

/// By the operator's id.
#[derive(Default)]
pub struct Operations(HashMap<i64, Operation>);

impl Operations {
    pub fn announce(&mut self, id: Option<i64>, args: Node<'_>, facts: &mut Facts) {
        let operation = Operation::of(args, facts).filter(|operation| operation.op != "wait");
        if self.0.len() < MAX_ANNOUNCED {
            self.0.extend(id.zip(operation));
        }
    }

    pub fn of_kernel(&self, args: Node<'_>, facts: &mut Facts) -> Option<Operation> {
        Operation::of(args, facts).or_else(|| self.0.get(&args.get("External id").int()?).cloned())
    }
}
