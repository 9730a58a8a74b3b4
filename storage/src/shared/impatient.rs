//! A connection that gives a pipeline up at the first reply that does not come.

use redis::{Connection, ConnectionLike, RedisResult, Value};

/// redis's own goes on to the next reply, so a silent server costs the time limit once for each command.
/// After an error the connection is out of step, and must be dropped.
pub struct Impatient<'a>(pub &'a mut Connection);

impl ConnectionLike for Impatient<'_> {
    fn req_packed_commands(&mut self, commands: &[u8], skipped: usize, wanted: usize) -> RedisResult<Vec<Value>> {
        self.0.send_packed_command(commands)?;
        let mut replies = (0..skipped + wanted).map(|_| self.0.recv_response()).collect::<RedisResult<Vec<_>>>()?;
        Ok(replies.split_off(skipped))
    }

    fn req_packed_command(&mut self, command: &[u8]) -> RedisResult<Value> {
        self.0.req_packed_command(command)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }

    fn check_connection(&mut self) -> bool {
        self.0.check_connection()
    }

    fn is_open(&self) -> bool {
        self.0.is_open()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;
    use std::time::Duration;

    use redis::{Client, IntoConnectionInfo};

    use super::*;

    #[test]
    fn a_silent_server_is_waited_for_once() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("redis://{}", server.local_addr().unwrap()).into_connection_info().unwrap();
        let quiet = address.redis_settings().clone().set_skip_set_lib_name();
        let mut connection = Client::open(address.set_redis_settings(quiet)).unwrap().get_connection().unwrap();
        connection.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        let commands = redis::pipe().cmd("PING").cmd("PING").cmd("PING").clone();
        assert!(commands.query::<()>(&mut Impatient(&mut connection)).unwrap_err().is_timeout());

        // redis skips one late reply for each wait that ran out.
        let (mut peer, _) = server.accept().unwrap();
        peer.write_all(b":1\r\n:2\r\n:3\r\n:4\r\n").unwrap();
        connection.set_read_timeout(None).unwrap();
        assert_eq!(connection.recv_response().unwrap(), Value::Int(2));
    }
}
