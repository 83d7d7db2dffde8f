// Package env works out what a pod's processes see of the world: their
// variables, command line, host name, /etc/hosts and resolv.conf. It needs no
// container runtime, and builds on every operating system.
//
// # On its own
//
// [Resolve] returns a container's variables and its expanded command line. It
// reads ConfigMaps, Secrets and Services through [Objects], and [Listers] makes
// that from client-go's listers. It may be called before the pod has an address:
// the result then says what still waits for one.
//
// [Hostname], [HostsFile] and [DNS.ForPod] are pure functions that give the rest.
//
// # As a hook
//
// [New] returns a [Hook] that does all of this for package pod/lifecycle. It
// writes each pod's hosts file to <root>/pods/<uid>/etc-hosts, and leaves the
// removal of that directory to package pod/volume. Put it before pod/volume's
// hook, which expands subPathExpr from the variables.
//
// # Variables from files
//
// A fileKeyRef is read from its emptyDir each time that a container is created. A line is
// KEY='value', where the value is literal and may span lines, or KEY=value. Lines that begin
// with # are comments, and the first entry for a key counts. An optional one may lack its file.
//
// # Limits
//
// A container's variables and command line may come to 8 MiB, which is more than
// Linux can start a process with. A file of variables may have 1 MiB. Errors
// name variables, objects and keys, and never hold a value.
package env
