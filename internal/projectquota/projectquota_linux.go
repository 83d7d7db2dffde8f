package projectquota

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are from linux/fs.h and linux/quota.h. The ioctls are encoded as on x86 and Arm.
const (
	getAttributes  = 0x801c581f // FS_IOC_FSGETXATTR
	setAttributes  = 0x401c5820 // FS_IOC_FSSETXATTR
	projectInherit = 0x200      // FS_XFLAG_PROJINHERIT

	getProjectQuota = 0x800007<<8 | 2 // QCMD(Q_GETQUOTA, PRJQUOTA)
)

// attributes is struct fsxattr.
type attributes struct {
	flags, _, _, project, _ uint32
	_                       [8]byte
}

// quota is struct if_dqblk.
type quota struct {
	blockHardLimit, blockSoftLimit, bytes  uint64
	inodeHardLimit, inodeSoftLimit, inodes uint64
	_, _                                   uint64
	_                                      uint32
}

// assigning is held from finding a free ID until a directory has it.
var assigning sync.Mutex

// Assign gives an empty directory a project of its own. One that is in a project already
// stays there, since an administrator may have set a limit on that.
func Assign(dir string) error {
	file, attrs, err := open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	if attrs.project != 0 {
		return nil
	}

	assigning.Lock()
	defer assigning.Unlock()
	for id := uint32(firstID); id != 0; id++ {
		q, err := quotaOf(file, id)
		if err != nil {
			return err
		}
		if q == (quota{}) {
			attrs.project, attrs.flags = id, attrs.flags|projectInherit
			return ioctl(file, setAttributes, &attrs)
		}
	}
	return errors.New("no project ID is free")
}

// Of returns what a directory holds, if it has a project of its own that is being counted.
func Of(dir string) (Usage, bool) {
	file, attrs, err := open(dir)
	if err != nil {
		return Usage{}, false
	}
	defer file.Close()
	if attrs.project < firstID || attrs.flags&projectInherit == 0 {
		return Usage{}, false
	}
	parent, around, err := open(dir + "/..")
	if err != nil {
		return Usage{}, false
	}
	defer parent.Close()
	q, err := quotaOf(file, attrs.project)
	return Usage{Bytes: q.bytes, Inodes: q.inodes}, err == nil && around.project != attrs.project
}

func open(dir string) (*os.File, attributes, error) {
	var attrs attributes
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, attrs, err
	}
	if err := ioctl(file, getAttributes, &attrs); err != nil {
		file.Close()
		return nil, attrs, err
	}
	return file, attrs, nil
}

func ioctl(file *os.File, request uintptr, attrs *attributes) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(attrs))); errno != 0 {
		return fmt.Errorf("the project of %s: %w", file.Name(), errno)
	}
	return nil
}

// quotaOf returns the zero quota for a project that the file system has never had.
func quotaOf(file *os.File, id uint32) (q quota, err error) {
	_, _, errno := unix.Syscall6(unix.SYS_QUOTACTL_FD, file.Fd(), getProjectQuota, uintptr(id), uintptr(unsafe.Pointer(&q)), 0, 0)
	if errno != 0 && errno != unix.ENOENT {
		return quota{}, fmt.Errorf("the project quotas of %s: %w", file.Name(), errno)
	}
	return q, nil
}
