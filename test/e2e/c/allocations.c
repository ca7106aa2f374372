/* Linked into a program, this counts its allocations and its libraries', and prints the count. */
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static int count;

static void counted(void) { __atomic_add_fetch(&count, 1, __ATOMIC_RELAXED); }

void *malloc(size_t size) { return counted(), __libc_malloc(size); }
void *calloc(size_t items, size_t size) { return counted(), __libc_calloc(items, size); }
void *realloc(void *old, size_t size) { return counted(), __libc_realloc(old, size); }
void *mmap(void *at, size_t size, long access, long flags, long file, long offset) {
  return counted(), (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}

__attribute__((destructor)) static void report(void) { fprintf(stderr, "%d allocations\n", count); }
