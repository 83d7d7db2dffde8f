// Package fsusage says how full a file system is.
package fsusage
