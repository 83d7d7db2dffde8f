// Package mounts makes, finds and removes mounts. On other systems than Linux, nothing
// is ever mounted.
package mounts
