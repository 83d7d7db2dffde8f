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
// gives the end of a file, for a termination message. Both take constant memory
// however long a line is, and skip damaged records.
//
// As with the kubelet, only the live file is read, though a follower carries on
// into the next one. A follower that falls more than a whole file behind misses
// the files between. Unlike the kubelet, a tail counts lines and not records, so
// it never starts within a line.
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
