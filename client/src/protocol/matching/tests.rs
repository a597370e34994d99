//! Checks both queues against lists that are searched from the start.

use proptest::prelude::*;

use super::posted::PostedReceives;
use super::unexpected::UnexpectedQueue;
use crate::protocol::pattern::{Envelope, Pattern};
use crate::{Channel, Peer, RecvTag, Source};

#[derive(Debug, Clone)]
enum Step {
    Arrive(Envelope),
    Receive(Source, RecvTag),
    Probe(Source, RecvTag),
    Cancel(prop::sample::Index),
    Forget(Peer),
}

fn generate_steps() -> impl Strategy<Value = Vec<Step>> {
    let peer = || (0..3u32).prop_map(Peer);
    let channel = || (0..2u8).prop_map(Channel);
    let receive_arguments = move || {
        let source = prop_oneof![1 => Just(Source::Any), 2 => peer().prop_map(Source::Peer)];
        let ignore = prop_oneof![3 => Just(0), 1 => 0..16u64, 1 => Just(u64::MAX)];
        let tag = (0..16u64, ignore, channel());
        (source, tag.prop_map(|(tag, ignore, channel)| RecvTag { tag, ignore, channel }))
    };
    let envelope = (peer(), channel(), 0..16u64);
    let step = prop_oneof![
        400 => envelope.prop_map(|(source, channel, tag)| Step::Arrive(Envelope { source, channel, tag })),
        400 => receive_arguments().prop_map(|(source, tag)| Step::Receive(source, tag)),
        50 => receive_arguments().prop_map(|(source, tag)| Step::Probe(source, tag)),
        50 => any::<prop::sample::Index>().prop_map(Step::Cancel),
        1 => peer().prop_map(Step::Forget),
    ];
    prop::collection::vec(step, 0..5000)
}

fn is_match(source: Source, tag: RecvTag, envelope: &Envelope) -> bool {
    (source == Source::Any || source == Source::Peer(envelope.source))
        && tag.channel == envelope.channel
        && (tag.tag ^ envelope.tag) & !tag.ignore == 0
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn matching_agrees_with_linear_search(steps in generate_steps()) {
        let (mut posted_receives, mut unexpected_queue) = (PostedReceives::default(), UnexpectedQueue::default());
        let mut receives: Vec<(Source, RecvTag, usize, u64)> = Vec::new();
        let mut messages: Vec<(Envelope, usize)> = Vec::new();
        for (id, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(envelope) => {
                    let index = receives.iter().position(|&(source, tag, ..)| is_match(source, tag, &envelope));
                    prop_assert_eq!(posted_receives.take_match(envelope), index.map(|index| receives.remove(index).2));
                    if index.is_none() {
                        unexpected_queue.push(id as u64, envelope, (envelope, id));
                        messages.push((envelope, id));
                    }
                }
                Step::Receive(source, tag) | Step::Probe(source, tag) => {
                    let pattern = Pattern::new(source, tag);
                    let index = messages.iter().position(|(envelope, _)| is_match(source, tag, envelope));
                    let position = unexpected_queue.find(pattern);
                    prop_assert_eq!(position.map(|position| *unexpected_queue.get(position)), index.map(|index| messages[index]));
                    let position_by_order = index.and_then(|index| unexpected_queue.find_by_order(messages[index].1 as u64));
                    prop_assert_eq!(position_by_order.map(|position| *unexpected_queue.get(position)), index.map(|index| messages[index]));
                    match (step, position.zip(index)) {
                        (Step::Probe(..), _) => {}
                        (_, Some((position, index))) => prop_assert_eq!(unexpected_queue.take(position), messages.remove(index)),
                        (_, None) => {
                            receives.push((source, tag, id, posted_receives.get_next_sequence()));
                            posted_receives.push(pattern, id);
                        }
                    }
                }
                Step::Cancel(choice) if !receives.is_empty() => {
                    let (source, tag, _, sequence) = receives.remove(choice.index(receives.len()));
                    posted_receives.remove_receive(Pattern::new(source, tag), sequence);
                }
                Step::Cancel(_) => {}
                Step::Forget(peer) => {
                    let expected: Vec<_> = messages.extract_if(.., |(envelope, _)| envelope.source == peer).collect();
                    prop_assert_eq!(unexpected_queue.extract_matching_messages(|(envelope, _)| envelope.source == peer), expected);
                }
            }
            prop_assert_eq!(posted_receives.is_empty(), receives.is_empty());
        }
    }
}
