//! The async interface: tasks that share an endpoint, futures that are dropped, and idle waits.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use trunkline::asynchronous::{Endpoint, Job};
use trunkline::{Collective, Ending, Error, RecvTag, SendTag, Source, Sum};
use trunkline_tests::{Cluster, WAIT_TIMEOUT};

use super::{crash_rank, join_job};

const LARGE_BYTES: usize = 3 << 20;

/// Runs `test` on two ranks of one node under tokio's threads, then of two nodes on one thread.
fn run_on_shm_and_tcp(test: impl AsyncFn(Job, Job)) {
    let cluster = Cluster::start(2, &[]);
    let builders = [
        tokio::runtime::Builder::new_multi_thread(),
        tokio::runtime::Builder::new_current_thread(),
    ];
    for (node, mut builder) in builders.into_iter().enumerate() {
        let mut jobs =
            join_job(&cluster, &[0, node]).into_iter().map(|job| job.into_async().unwrap());
        let test_future =
            async { timeout(WAIT_TIMEOUT, test(jobs.next().unwrap(), jobs.next().unwrap())).await };
        builder.enable_time().build().unwrap().block_on(test_future).expect("the test timed out");
    }
}

fn generate_pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|offset| ((offset + seed) % 251) as u8).collect()
}

fn poll_once<F: Future>(future: F) -> Poll<F::Output> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn concurrent_tasks_share_an_endpoint() {
    run_on_shm_and_tcp(async |first, second| {
        let mut tasks = JoinSet::new();
        for tag in 0..16 {
            let len = move |round: usize| [8, 5000, 200_000][(round + tag as usize) % 3];
            let (requester, responder) = (first.clone(), second.clone());
            tasks.spawn(async move {
                for round in 0..20 {
                    let (send_result, data) =
                        requester.send(1, tag, generate_pattern(len(round), round)).await;
                    let (status, reply) = requester.recv(1, tag, vec![0u8; len(round)]).await;
                    assert!(send_result.unwrap().len == status.unwrap().len && reply == data);
                }
            });
            tasks.spawn(async move {
                for _ in 0..20 {
                    let message = responder.claim(Source::Any, tag).await.unwrap();
                    let buffer = responder.alloc::<u8>(message.status().len).unwrap();
                    let (status, data) = responder.recv_claimed(message, buffer).await;
                    responder.send(status.unwrap().source, tag, data).await.0.unwrap();
                }
            });
        }
        tasks.join_all().await;
        first.close().await.unwrap();
        assert!(matches!(second.probe(Source::Any, 0).await, Err(Error::Alone)));
        second.send(1, 0, vec![5u8]).await.0.unwrap();
        assert_eq!(second.probe(Source::Any, 0).await.unwrap().source.index(), 1);
    });
}

#[test]
fn dropped_receive_preserves_message_order() {
    run_on_shm_and_tcp(async |sender, receiver| {
        for (tag, len) in [(1, 10), (2, LARGE_BYTES), (3, 10)] {
            // A send that is dropped still completes.
            drop(poll_once(sender.send(
                1,
                SendTag::new(tag).immediate(tag),
                generate_pattern(len, 1),
            )));
        }
        receiver.probe(0, 3).await.unwrap();
        // This may complete in its only poll, if both sides are fast.
        let is_dropped = poll_once(receiver.recv(0, 2, vec![0u8; 100])).is_pending();
        for tag in (1..=3).filter(|&tag| tag != 2 || is_dropped) {
            let (status, data) = receiver.recv(0, RecvTag::ANY, vec![0u8; LARGE_BYTES]).await;
            let (status, len) = (status.unwrap(), if tag == 2 { LARGE_BYTES } else { 10 });
            assert_eq!((status.tag, status.immediate, status.len), (tag, Some(tag), len));
            assert!(data[..len] == generate_pattern(len, 1));
        }
    });
}

#[test]
fn repeatedly_dropped_receives_lose_no_message() {
    run_on_shm_and_tcp(async |sender, receiver| {
        let len = |number: usize| [16, 40_000, LARGE_BYTES][number % 3];
        let send_task = tokio::spawn(async move {
            for number in 0..30 {
                sender.send(1, 0, generate_pattern(len(number), number)).await.0.unwrap();
            }
        });
        let (mut number, mut dropped_count) = (0, 0);
        while number < 30 {
            let buffer = vec![0u8; len(number)];
            let Poll::Ready((status, data)) = poll_once(receiver.recv(0, 0, buffer)) else {
                dropped_count += 1;
                sleep(Duration::from_millis(1)).await;
                continue;
            };
            assert!(
                data[..status.unwrap().len] == generate_pattern(len(number), number),
                "{number}"
            );
            number += 1;
        }
        assert!(dropped_count > 0);
        send_task.await.unwrap();
    });
}

#[test]
fn short_buffer_receives_truncated_message() {
    run_on_shm_and_tcp(async |sender, receiver| {
        for len in [100, LARGE_BYTES] {
            let send_task = sender.send(1, 0, generate_pattern(len, 0));
            let (send_result, (status, data)) =
                tokio::join!(send_task, receiver.recv(0, 0, vec![0u8; 9]));
            assert!(
                matches!(status, Err(Error::Truncated { status, capacity: 9 }) if status.len == len)
            );
            assert_eq!((send_result.0.unwrap().len, data), (len, generate_pattern(9, 0)));
        }
    });
}

#[test]
fn windows_are_served_without_owner_calls() {
    run_on_shm_and_tcp(async |owner, other| {
        let heap = owner.expose_mut(vec![0u64; 100_000]).unwrap();
        let region = owner.expose_mut(owner.alloc::<u64>(100_000).unwrap()).unwrap();
        for window in [heap.handle(), region.handle()] {
            other.put(&window, 800, vec![7u64; 50_000]).await.0.unwrap();
            let completion = Some(SendTag::new(5));
            other.put_batch(&window, &[16..24, 0..8], vec![3u64, 1], completion).await.0.unwrap();
            assert_eq!(other.fetch_add(&window, 0, 10u64).await.unwrap(), 1);
            assert_eq!(other.swap(&window, 8, 2u64).await.unwrap(), 0);
            assert_eq!(other.compare_swap(&window, 16, 3u64, 4).await.unwrap(), 3);
            let (result, words) =
                other.get_batch(&window, &[792..808, 0..24], vec![0u64; 5], None).await;
            assert_eq!((result.unwrap(), words), ((), vec![0, 7, 11, 2, 4]));
            let (result, _) = other.get_batch(&window, &[0..8, 0..9], vec![0u64; 2], None).await;
            assert!(matches!(result, Err(Error::Invalid(_))));
            owner.recv(1, 5, Vec::<u8>::new()).await.0.unwrap();
        }
        let handle = heap.handle();
        assert_eq!(owner.revoke(heap).await.unwrap()[50_099..][..2], [7, 0]);
        assert!(matches!(other.get(&handle, 0, vec![0u8]).await.0, Err(Error::Access(_))));
    });
}

#[test]
fn dropped_collective_completes_and_rank_failure_fails_the_next() {
    run_on_shm_and_tcp(async |first, second| {
        assert!(poll_once(first.allreduce(vec![1u32; 300_000], Sum)).is_pending());
        assert!(second.allreduce(vec![2u32; 300_000], Sum).await.unwrap() == [3; 300_000]);
        let gather_in_subgroup = async |job: &Job| {
            job.barrier().await?;
            let group = job.run(Collective::split(job.world(), 0, 1 - job.rank())).await?;
            job.run(Collective::allgather(&group, vec![job.rank()], vec![0; 2])).await
        };
        let results = tokio::try_join!(gather_in_subgroup(&first), gather_in_subgroup(&second));
        assert_eq!(results.unwrap(), (vec![1, 0], vec![1, 0]));
        crash_rank(second);
        assert_eq!(first.barrier().await.unwrap_err().to_string(), "rank 1 has died");
    });
}

#[test]
fn open_endpoint_resolves_by_name_and_reports_departures() {
    let cluster = Cluster::start(1, &[]);
    let socket = &cluster.nodes[0].socket;
    let test_future = async {
        let server = Endpoint::open_at(socket, "open").await.unwrap();
        server.publish("server").await.unwrap();
        for ending in [Ending::Left, Ending::Died] {
            let client = Endpoint::open_at(socket, "open").await.unwrap();
            let peer = client.connect(&client.resolve("", "server").await.unwrap()).unwrap();
            client.send(peer, 0, vec![1u8]).await.0.unwrap();
            let source = server.recv(Source::Any, 0, vec![0u8]).await.0.unwrap().source;
            let end = async {
                sleep(Duration::from_millis(20)).await;
                if ending == Ending::Left {
                    client.close().await.unwrap()
                } else {
                    crash_rank(client)
                }
            };
            let (departure, probe, ()) =
                tokio::join!(server.departure(), server.probe(source, 0), end);
            assert_eq!(
                departure.map(|departure| (departure.peer, departure.ending)).unwrap(),
                (source, ending)
            );
            assert!(matches!(probe, Err(Error::Gone(_))));
            server.forget(source).unwrap();
        }
    };
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(async { timeout(WAIT_TIMEOUT, test_future).await })
        .unwrap();
}

/// The waker of a minimal executor: it unparks a thread and counts the wake-ups.
struct ThreadWaker(Thread, AtomicUsize);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(1, SeqCst);
        self.0.unpark();
    }
}

#[test]
fn task_is_woken_only_by_a_matching_message() {
    let cluster = Cluster::start(2, &[]);
    for node in [0, 1] {
        let mut jobs = join_job(&cluster, &[0, node]);
        let receiver = jobs.pop().unwrap().into_async().unwrap();
        let thread_waker = Arc::new(ThreadWaker(std::thread::current(), AtomicUsize::new(0)));
        let waker = Waker::from(thread_waker.clone());
        let mut receive = pin!(receiver.recv(0, 7, vec![0u8]));
        let mut poll = || receive.as_mut().poll(&mut Context::from_waker(&waker));
        let is_rescheduled = |_: &u32| poll().is_pending() && thread_waker.1.swap(0, SeqCst) > 0;
        assert!(
            (0..10_000).take_while(is_rescheduled).count() < 10_000,
            "the task never stops rescheduling itself"
        );

        jobs[0].send(1, 8, &[1u8]).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(thread_waker.1.load(SeqCst), 0);
        jobs[0].send(1, 7, &[2u8]).unwrap();
        trunkline_tests::wait_until("the task is woken", || thread_waker.1.load(SeqCst) > 0);
        assert!(matches!(poll(), Poll::Ready((Ok(_), data)) if data == [2]));
    }
}

/// If each message scanned all waiting tasks, this task count would take many minutes.
#[test]
fn wakeup_scales_to_many_tasks() {
    const TASK_COUNT: u64 = 60_000;
    let cluster = Cluster::start(1, &[]);
    let [mut sender, receiver] = [(); 2].map(|()| cluster.open_endpoint(0, "job"));
    let peer = sender.connect(&receiver.address()).unwrap();
    let (receiver, (completion, results)) =
        (receiver.into_async().unwrap(), std::sync::mpsc::channel());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    // Half of them share one tag, and half have a tag each.
    let get_tag = |index: u64| if index.is_multiple_of(2) { 0 } else { index };
    for index in 0..TASK_COUNT {
        let (receiver, completion) = (receiver.clone(), completion.clone());
        runtime.spawn(async move {
            let (status, buffer) = receiver.recv(Source::Any, get_tag(index), vec![0u64]).await;
            completion.send((status.unwrap().tag, buffer[0])).unwrap();
        });
    }
    let deadline = std::time::Instant::now() + WAIT_TIMEOUT;
    for index in (0..TASK_COUNT).rev() {
        sender.send(peer, get_tag(index), &[index]).unwrap();
        let remaining_time = deadline.checked_duration_since(std::time::Instant::now());
        let result = results.recv_timeout(remaining_time.expect("all messages arrive in time"));
        assert_eq!(result, Ok((get_tag(index), index)));
    }
}

#[test]
fn message_skips_probing_and_unpolled_tasks() {
    run_on_shm_and_tcp(async |first, second| {
        let mut unpolled_receive = Box::pin(second.recv(0, 1, vec![0u8]));
        assert!(poll_once(unpolled_receive.as_mut()).is_pending());
        let (prober, receiver) = (second.clone(), second.clone());
        let probe_task = tokio::spawn(async move { prober.probe(0, 1).await.unwrap().len });
        sleep(Duration::from_millis(50)).await;
        let receive_task = tokio::spawn(async move { receiver.recv(0, 1, vec![0u8]).await.1 });
        sleep(Duration::from_millis(50)).await;
        first.send(1, 1, vec![7u8]).await.0.unwrap();
        assert_eq!(receive_task.await.unwrap(), [7]);
        drop(unpolled_receive);
        first.send(1, 1, vec![8u8]).await.0.unwrap();
        assert_eq!(probe_task.await.unwrap(), 1);
    });
}
