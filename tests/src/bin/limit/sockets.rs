//! The limits of TCP on loopback, with non-blocking sockets that are busy-polled.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::ensure;
use trunkline_tests::method::{FILL_BYTE, Figure, get_window_size};

use crate::cores::measure_thread_pair;
use crate::pages::{create_huge_page_file, map_huge_pages};

/// Half a ping-pong.
pub fn measure_ping_pong(bytes: usize) -> anyhow::Result<Figure> {
    let [client, server] = connect_pair()?;
    let (request, mut reply, mut echo) = (vec![FILL_BYTE; bytes], vec![0; bytes], vec![0; bytes]);
    let ping = || {
        send_message(&client, &request);
        receive_message(&client, &mut reply);
    };
    let pong = || {
        receive_message(&server, &mut echo);
        send_message(&server, &echo);
    };
    Ok(Figure::from_seconds(measure_thread_pair(ping, pong)? / 2.0))
}

/// A stream from a file in huge pages, which only the receiver copies. It acknowledges each window.
pub fn measure_sendfile(bytes: usize) -> anyhow::Result<Figure> {
    let ([client, server], len) = (connect_pair()?, get_window_size(bytes) * bytes);
    let (source, mut target) = (create_huge_page_file(len)?, map_huge_pages(len)?);
    target.fill(!FILL_BYTE);
    let send_all = || {
        for start in (0..len).step_by(bytes) {
            transfer_all_bytes(bytes, |transferred_bytes| {
                let mut offset = (start + transferred_bytes) as u64;
                Ok(rustix::fs::sendfile(
                    &client,
                    &source,
                    Some(&mut offset),
                    bytes - transferred_bytes,
                )?)
            });
        }
        receive_message(&client, &mut [0]);
    };
    let receive_all = || {
        target[..len].chunks_mut(bytes).for_each(|message| receive_message(&server, message));
        send_message(&server, &[0]);
    };
    let seconds = measure_thread_pair(send_all, receive_all)?;
    ensure!(target[..len].iter().all(|byte| *byte == FILL_BYTE), "the stream lost bytes");
    Ok(Figure::from_window_time(1, bytes, seconds))
}

fn connect_pair() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &sockets {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    Ok(sockets)
}

fn send_message(mut socket: &TcpStream, message: &[u8]) {
    transfer_all_bytes(message.len(), |transferred_bytes| {
        socket.write(&message[transferred_bytes..])
    });
}

fn receive_message(mut socket: &TcpStream, message: &mut [u8]) {
    transfer_all_bytes(message.len(), |transferred_bytes| {
        socket.read(&mut message[transferred_bytes..])
    });
}

/// Repeats `call`, passing the bytes transferred so far, until `len` bytes are transferred.
fn transfer_all_bytes(len: usize, mut call: impl FnMut(usize) -> io::Result<usize>) {
    let mut transferred_bytes = 0;
    while transferred_bytes < len {
        match call(transferred_bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => transferred_bytes += result.expect("both ends are open"),
        }
    }
}
