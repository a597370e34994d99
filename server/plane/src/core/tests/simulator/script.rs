//! The random workload of one job: a script for each member, and the length of every message.

use std::collections::{BTreeMap, VecDeque};
use std::sync::LazyLock;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

/// The longest message, put or get.
pub(super) const MAX_TRANSFER_BYTES: usize = 20_000;
/// The number of different payloads of one length.
const PAYLOAD_COUNT: usize = 65_521;

/// Random bytes that depend only on `key`.
pub(super) fn get_payload(key: u64, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        SmallRng::seed_from_u64(0).random_iter().take(PAYLOAD_COUNT + MAX_TRANSFER_BYTES).collect()
    });
    &BYTES[(key % PAYLOAD_COUNT as u64) as usize..][..len]
}

/// Messages that must match in order. Each has its sequence number in its tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MessageStream {
    pub(super) sender: usize,
    pub(super) receiver: usize,
    /// Whether its receives are from any source.
    pub(super) is_wildcard: bool,
}

impl MessageStream {
    pub(super) fn get_payload(
        self,
        job_index: usize,
        sequence: usize,
        len: usize,
    ) -> &'static [u8] {
        let stream = ((job_index * 4 + self.sender) * 4 + self.receiver) * 2;
        get_payload(((stream + usize::from(self.is_wildcard)) * 251 + sequence) as u64, len)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum CollectiveKind {
    Allreduce,
    Broadcast { root: usize },
    Alltoall,
}

/// A call that a program starts. Members are named by their index in the job.
#[derive(Debug, Clone, Copy)]
pub(super) enum Action {
    /// Sends the next `count` messages of `stream`.
    Send {
        stream: MessageStream,
        count: usize,
    },
    /// Posts `count` receives for `stream`.
    Receive {
        stream: MessageStream,
        count: usize,
    },
    Put {
        target: usize,
        len: usize,
    },
    Get {
        target: usize,
        len: usize,
    },
    FetchAdd {
        target: usize,
    },
    /// Sends a synchronous message that no receive matches, and cancels it.
    SendAndCancel {
        target: usize,
        len: usize,
    },
    Collective {
        kind: CollectiveKind,
        element_count: usize,
    },
    /// Tries to reach a rank of another job.
    ConnectToForeignRank,
}

pub(super) struct Workload {
    /// By member.
    pub(super) scripts: Vec<VecDeque<Action>>,
    /// The length of each message of a stream.
    pub(super) message_lengths: BTreeMap<MessageStream, Vec<usize>>,
}

fn choose_len(random: &mut SmallRng) -> usize {
    let max_len = *[32, 300, 5000, MAX_TRANSFER_BYTES].choose(random).unwrap();
    random.random_range(0..=max_len)
}

impl Workload {
    /// Every message has a receive, and no action blocks, so a job without faults must finish.
    pub(super) fn generate(member_count: usize, is_ranked: bool, random: &mut SmallRng) -> Self {
        let mut scripts = vec![VecDeque::new(); member_count];
        let (mut message_lengths, mut late_receives) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for _ in 0..random.random_range(5..40) {
            let origin = random.random_range(0..member_count);
            let target = (origin + random.random_range(1..member_count)) % member_count;
            let is_wildcard = random.random_bool(0.3);
            let stream = MessageStream { sender: origin, receiver: target, is_wildcard };
            let action = match random.random_range(0..100) {
                0..12 => Action::Put { target, len: choose_len(random) },
                12..24 => Action::Get { target, len: choose_len(random) },
                24..44 => Action::FetchAdd { target },
                44..46 => Action::ConnectToForeignRank,
                46..49 => Action::SendAndCancel { target, len: choose_len(random) },
                49..55 if is_ranked => {
                    let element_count = *[1, 100, 2000].choose(random).unwrap();
                    let kinds = [
                        CollectiveKind::Allreduce,
                        CollectiveKind::Broadcast { root: origin },
                        CollectiveKind::Alltoall,
                    ];
                    let action =
                        Action::Collective { kind: *kinds.choose(random).unwrap(), element_count };
                    scripts.iter_mut().for_each(|script| script.push_back(action));
                    continue;
                }
                kind => {
                    // A flood exceeds a small `unexpected_limit`, so its payloads are deferred.
                    let is_flood = kind >= 94;
                    let count = if is_flood { 10 } else { random.random_range(1..=2) };
                    let lengths =
                        (0..count).map(|_| if is_flood { 1000 } else { choose_len(random) });
                    message_lengths.entry(stream).or_default().extend(lengths);
                    let receive = Action::Receive { stream, count };
                    if is_flood || random.random_bool(0.15) {
                        late_receives.push((target, receive));
                    } else {
                        scripts[target].push_back(receive);
                    }
                    Action::Send { stream, count }
                }
            };
            scripts[origin].push_back(action);
        }
        late_receives.into_iter().for_each(|(member, receive)| scripts[member].push_back(receive));
        Self { scripts, message_lengths }
    }
}
