// Package logs reads and rotates the log files that a CRI runtime writes for
// containers.
//
// The runtime writes one record to a line: a time, a stream, a tag and some
// output. It cuts a long line into records tagged P, and tags the last F.
//
//	2026-01-02T15:04:05.999999999Z stdout F hello
//
// # Reading
//
// A [Reader] gives what kubectl logs shows, and fits package node/server. [Tail]
// gives the end of a log, for a termination message. Both take constant memory
// however long a line is, and skip damaged records.
//
// Unlike the kubelet, both read all of a log's files, and join a line that a
// rotation has split. They open the files first, so whatever is then rotated,
// compressed or removed, each line comes once. A follower that falls behind misses
// only files that were both begun and removed while it did. A damaged archive
// gives its lines up to the damage, and the next file follows.
//
// A tail reads backwards only as far as it must, and a start time skips the files
// before it. A tail counts lines and not records, so it never starts within a line.
//
// # Rotating
//
// Runtimes don't rotate logs. A [Rotator] does, with the kubelet's file names:
//
//	0.log                       the live file
//	0.log.20260102-150405       the one before, still plain for log shippers
//	0.log.20260102-140210.gz    older ones
//
// Whoever removes a container must remove all of these.
package logs
